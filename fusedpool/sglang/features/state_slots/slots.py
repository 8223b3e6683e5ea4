"""Takes and gives up the checkpoints of SGLang's requests, as `SlotShares` decides.

SGLang's lazy strategy takes a checkpoint's slot when it is about to be written, and frees the old checkpoint
afterwards. Every `extra_buffer` server runs it here, with one difference: a request may hold no checkpoint at all. Both
entries of its ping-pong buffer are then empty, and it leaves nothing in the prefix cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.plan import TREE_STATE
from sglang.srt.runtime_context import (
    get_exec,
    get_memory,
    get_schedule,
    mamba_cache_chunk_size,
    mamba_checkpoint_grid,
    mamba_track_grid,
)

from fusedpool.admission.checkpoints import Prompt
from fusedpool.admission.slot_shares import SlotShares
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.features.state_slots.prefixes import Prefixes
from fusedpool.sglang.protocols import KvInfo, Req, RequestTable, Scheduler


def make_lazy(requests: RequestTable) -> None:
    """Call before anything else has seen SGLang's request table."""
    if not requests.enable_mamba_extra_buffer:
        return
    get_exec().mamba._set("enable_mamba_extra_buffer_lazy", True)  # It is derived, so `override` does not take it.
    requests.enable_mamba_extra_buffer_lazy, requests.mamba_initial_tracking_slots = True, 0
    requests.mamba_ping_pong_track_buffer_size = 2  # Without overlap it is 1.
    table = requests.req_index_to_mamba_ping_pong_track_buffer_mapping
    with torch.inference_mode(table.is_inference()):
        table.resize_(len(table), 2).zero_()


class StateSlots(SlotShares):
    def __init__(self, scheduler: Scheduler, counts: ServerCounts, stock_cap: int) -> None:
        self._scheduler, self._counts, self._cache = scheduler, counts, scheduler.tree_cache
        block_tokens, host_tier = mamba_checkpoint_grid(self._cache.page_size), get_memory().enable_hierarchical_cache
        super().__init__(counts, block_tokens, self._has_state, stock_cap=stock_cap, host_tier=host_tier)
        self._storage, self._slots = self._cache.kv_storage(), scheduler.token_to_kv_pool_allocator.state_slots
        self._state = self._cache.slot_id(TREE_STATE)
        self._others = tuple(part for part in self._cache.tree_components if part != self._state)
        self.tracks: bool = self._cache.enable_mamba_extra_buffer  # False for `no_buffer`
        self._mixes: bool = get_schedule().enable_mixed_chunk
        state_chunk = getattr(scheduler.model_config.hf_text_config, "mamba_chunk_size", 64)
        self._shortest_checkpointed: int = min(mamba_cache_chunk_size(), state_chunk)  # the shortest prefill, in tokens
        self._interval: int = mamba_track_grid(self._cache.page_size) if self.tracks else block_tokens  # in decode
        self.prefixes = Prefixes(scheduler, self.policy, self._interval)
        self._owed: set[Req] = set()  # requests that are to have a checkpoint, and have no slot for it yet
        self.num_skipped = 0  # checkpoints that were not written, or were given up

    # Admission

    def branch_point(self, prompt: Prompt, cached_tokens: int) -> int | None:
        """With `no_buffer`, SGLang seldom caches a common prefix by itself, however few requests run."""
        choose = super().branch_point if self.tracks else self.policy.branch_point
        return choose(prompt, cached_tokens)

    def set_aside(self, req: Req, num_admitted: int) -> int:
        """How many free or evictable slots are kept for checkpoints, and so cannot hold `req`'s working state."""
        return self._set_aside(self._num_running() + num_admitted, req.last_node, len(self._owed) + self._is_owed(req))

    def note_start(self, req: Req) -> None:
        self._note_resume(req.last_node)
        if self._is_owed(req):
            self._owed.add(req)

    def has_checkpoints(self) -> bool:
        return bool(self._holders())

    def shed_for_decode(self) -> bool:
        """In unified memory, give up some checkpoints rather than retract a request. False if none is left."""
        if self.is_static:
            return False
        unlocked = [self._unlock_source(req) for req in self._scheduler.running_reqs]
        return any(unlocked) or self._give_up(len(self._holders()) // 8 + 1, even_kept=True)

    # Checkpoints

    def before_prefill(self, reqs: Sequence[Req]) -> list[Any]:
        """Make room for the requests' working slots and checkpoints. Returns those that are to write one."""
        self.prefixes.num_prefills += not (self._mixes and self._scheduler.running_reqs)  # A mixed pass decodes too.
        for req in reqs:
            if not req.kv.holds_kv or req.session is not None:
                req.fusedpool_first_pass = self._scheduler.forward_ct + 1
                self.prefixes.note_start(req)
        num_working = sum(not req.kv.holds_mamba for req in reqs)
        wanting = [
            req
            for req in reqs
            if self.tracks and req.extend_len >= self._shortest_checkpointed and not _has_next_slot(req.kv)
        ]
        writing = list(compress(wanting, self._choose(wanting, num_working)))
        self._evict_for(num_working + len(writing))
        return writing

    def at_boundary(self, reqs: Sequence[Req]) -> list[bool]:
        """Make room for the checkpoints that a decode is about to write. False for each that is skipped."""
        if self._priced and not (self._scheduler.waiting_queue or self.is_past_stock_cap()):
            self._reset(priced=False)  # The crowd has gone, and no admission pass has come to say so.
        chosen = self._choose(reqs, 0)
        self._evict_for(sum(chosen))
        return chosen

    def note_skip(self, req: Req) -> None:
        """Count a skipped checkpoint. With drafts a request asks at each step near a boundary, which counts once."""
        nearest = (req.kv.kv_committed_len + self._interval // 2) // self._interval
        boundary = nearest if req.decode_batch_idx else -1  # -1 is the checkpoint of its prompt.
        self.num_skipped += boundary != getattr(req, "fusedpool_skipped", None)
        req.fusedpool_skipped = boundary

    def _choose(self, reqs: Sequence[Req], num_working: int) -> list[bool]:
        """Which requests get a slot for a checkpoint, once `num_working` slots have gone to working states."""
        room = int(self._counts.unused(self.pool) / self._slot_size) - num_working
        is_short = self._is_short and len(self._scheduler.waiting_queue) > 0
        kept = self._num_kept(self._num_running() + num_working)
        chosen = []
        for req in reqs:
            if _holds_checkpoint(req.kv):
                if room <= kept and not self._mixes:  # A mixed pass would not write the new one.
                    self._drop(req)  # The new checkpoint takes the old one's slot.
                    room += 1
                takes = room > 0
            elif req in self._owed or self._keeps(req):
                takes = room > 0
            else:
                takes = not is_short and room > kept + len(self._owed)
            self._owed.discard(req)
            room -= takes
            chosen.append(takes)
            if not takes:
                self.note_skip(req)
        return chosen

    def _evict_for(self, num_slots: int) -> None:
        """Free so many slots. The prefix cache evicts its oldest states, so those worth more are locked meanwhile."""
        if not self.chooses_victims or (lacking := num_slots - self._slots.available_size()) <= 0:
            return
        cache, self._kept = self._cache, list(filter(self._has_state, self._kept))
        del self._kept[max(cache.mamba_evictable_size() - lacking, 0) :]
        locks = [cache.lock(node, self._others) for node in self._kept]
        cache.evict_for_alloc(KVDemand(state_slots=num_slots))
        for lock in locks:
            cache.unlock(lock)

    def _has_state(self, node: Any) -> bool:
        try:
            return self._cache.tree_core.get_component_device_value(node, self._state) is not None
        except KeyError:  # The node was evicted whole.
            return False

    def _weigh(self) -> None:
        self._owed = set()
        if not self._priced:
            return
        running, queue = list(self._scheduler.running_reqs), self._scheduler.waiting_queue
        prompts = [req.fusedpool_prompt for req in running]
        self._reprice(self.prefixes.step, prompts, (req.fusedpool_prompt for req in queue), len(queue))
        for req in running:
            if req.kv.mamba_last_track_seqlen is not None or not (self.tracks and self._keeps(req)):
                self._unlock_source(req)
            elif not (req.cached_tokens or req.kv.cache_protected_len or _holds_checkpoint(req.kv)):
                self._owed.add(req)

    def _give_up(self, count: int, *, even_kept: bool) -> bool:
        spare = [req for req in self._holders() if even_kept or not self._keeps(req)]
        for req in sorted(spare, key=_length)[:count]:
            self._drop(req)
            self.num_skipped += 1
        return bool(spare)

    def _keeps(self, req: Req) -> bool:
        if not self._priced or req.session is not None or req.bidir_prefix_len >= 0:
            return True
        branches = (req.mamba_branching_seqlen or 0) > req.kv.cache_protected_len and not req.output_ids
        return branches or self.policy.keeps(req.fusedpool_prompt, _length(req))

    def _is_owed(self, req: Req) -> bool:
        if not self.tracks:
            return req.mamba_branching_seqlen is not None
        return not _holds_checkpoint(req.kv) and self._keeps(req)

    def _holders(self) -> list[Any]:
        """The running requests whose checkpoints could be given up."""
        running = self._scheduler.running_reqs
        return [
            req for req in running if _holds_checkpoint(req.kv) and req.session is None and req.bidir_prefix_len < 0
        ]

    def _num_running(self) -> int:
        scheduler = self._scheduler
        return len(scheduler.running_reqs) + len(scheduler.prefill_launched_reqs)

    def _drop(self, req: Req) -> None:
        forget = TrackingAdvance(boundary=None, forget_previous=True, release_positions=(req.kv.mamba_last_track_idx,))
        self._storage.advance(req, tracking=forget)

    def _unlock_source(self, req: Req) -> bool:
        """Let the prefix cache evict the state that `req` has resumed from. Its pages stay locked."""
        lock = req.lock
        if lock is None or lock.swa_released or self._state in lock.receipt.skipped_lock_components:
            return False
        if self._scheduler.forward_ct <= req.fusedpool_first_pass or not req.output_ids:
            return False  # The pass that copies that state may be in flight until the next one is launched.
        self._cache.dec_lock_ref(lock.node, replace(lock.receipt, skipped_lock_components=self._others))
        lock.receipt.skipped_lock_components += (self._state,)
        return True


def _length(req: Req) -> int:
    return len(req.origin_input_ids) + len(req.output_ids)


def _has_next_slot(kv: KvInfo) -> bool:
    return kv.mamba_ping_pong_empty is not None and not kv.mamba_ping_pong_empty[kv.mamba_next_track_idx]


def _holds_checkpoint(kv: KvInfo) -> bool:
    """Whether it holds one checkpoint's slot, and no decode is writing a second."""
    empty, position = kv.mamba_ping_pong_empty, kv.mamba_last_track_idx
    return empty is not None and position == kv.mamba_next_track_idx and not empty[position] and empty[1 - position]
