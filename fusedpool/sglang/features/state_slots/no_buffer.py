"""Admission under SGLang's `no_buffer` strategy, which can cache a state only where a chunk ends.

To cache a prefix that other requests share, a prefill is therefore *cut* at that prefix's end, the request's branch.
"""

from fusedpool.admission.cuts import Cuts
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.features.state_slots.adder import SlotsAdder, SlotsAdmission
from fusedpool.sglang.features.state_slots.slots import StateSlots
from fusedpool.sglang.protocols import Req, Scheduler


class CuttingAdder(SlotsAdder):
    admission: "CuttingAdmission"

    def _mark_branch(self, req: Req, cached: int) -> None:
        """A cut costs a pass, so SGLang's own branch, which may save nothing, is dropped."""
        req.mamba_branching_seqlen = None
        if self._may_cut():
            super()._mark_branch(req, cached)

    def _may_cut(self) -> bool:
        """A chunk must be able to end anywhere, and SGLang has only one chunked request at a time."""
        scheduler = self.scheduler
        if self.rem_chunk_tokens is None or scheduler.truncation_align_size or scheduler.chunked_reqs:
            return False
        return self.admission.cuts.can_pay()

    def _aim_at_branch(self, req: Req, cached: int) -> bool:
        """End this pass's chunk at the branch, if it reaches so far."""
        if self.rem_chunk_tokens is not None and (to_branch := (req.mamba_branching_seqlen or 0) - cached) > 0:
            self.rem_chunk_tokens = min(self.rem_chunk_tokens, to_branch)
        return True

    def _note_start(self, req: Req, cached: int) -> None:
        super()._note_start(req, cached)
        rest = len(req.full_untruncated_fill_ids) - cached
        self.admission.cuts.note_start(req.fusedpool_prompt.keys, cached, rest, req.mamba_branching_seqlen)


class CuttingAdmission(SlotsAdmission):
    adder_base = CuttingAdder

    def __init__(self, scheduler: Scheduler, counts: ServerCounts, slots: StateSlots) -> None:
        super().__init__(scheduler, counts, slots)
        self.cuts = Cuts(slots.prefixes.block_tokens)
