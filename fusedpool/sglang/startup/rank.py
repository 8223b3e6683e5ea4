"""What the plugin keeps for one scheduler, once its event loop starts."""

from typing import Any

from sglang.srt.runtime_context import get_observability, get_parallel

from fusedpool.sglang.allocators.mamba.slots import SlotAdapter
from fusedpool.sglang.allocators.pages import Adapter
from fusedpool.sglang.allocators.watch import Watch
from fusedpool.sglang.features.admission.counts import counts_of
from fusedpool.sglang.features.admission.passes import Admission, admission_serves
from fusedpool.sglang.features.disaggregation.arrivals import Arrivals
from fusedpool.sglang.features.disaggregation.recovery import DecodeRecovery, PrefillRecovery
from fusedpool.sglang.features.disaggregation.sends import Sends
from fusedpool.sglang.features.fused_step.finish import Finisher
from fusedpool.sglang.features.pools.recovery import Recovery
from fusedpool.sglang.features.state_slots import cap
from fusedpool.sglang.features.state_slots.slots import StateSlots
from fusedpool.sglang.startup.metrics import Metrics
from fusedpool.sglang.startup.status import STOP_ON_FAULT, switched_on

_STEPS_BETWEEN_METRICS = 32
_RECOVERIES = {"null": Recovery, "prefill": PrefillRecovery, "decode": DecodeRecovery}


def queues_of(allocator: Any) -> list[Watch]:
    """The KV pool's queue and the state pool's, or none where stock serves."""
    if allocator.pools_share_memory and hasattr(allocator, "watch"):
        return [allocator.watch]  # Unified memory has one for all kinds of page.
    if not isinstance(allocator, Adapter):
        return []
    slots = allocator.state_slots
    return [allocator.watch, slots.watch] if isinstance(slots, SlotAdapter) else [allocator.watch]


class Rank:
    def __init__(self, scheduler: Any) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        self._queues = queues_of(allocator)
        self.pipelined: bool = get_parallel().pp_size > 1
        recovery = _RECOVERIES[scheduler.disaggregation_mode.value]
        self.recovery = recovery(scheduler, self._queues, stop_on_fault=switched_on(STOP_ON_FAULT))
        if isinstance(self.recovery, DecodeRecovery):
            self.arrivals = Arrivals(scheduler, self.recovery.note_taken)
        elif isinstance(self.recovery, PrefillRecovery):
            self.sends = Sends(scheduler)
        self._counts = counts_of(allocator, scheduler.tree_cache, slots_on_demand=cap.cap is not None)
        self._slots = allocator.on_demand = StateSlots(scheduler, self._counts, cap.cap.stock) if cap.cap else None
        self.admission = Admission(scheduler, self._counts, self._slots) if admission_serves() else None
        self.finisher = Finisher(scheduler.tree_cache) if Finisher.serves(scheduler.tree_cache) else None
        self.leaving: Any = None  # the request that is being released
        self._scheduler = scheduler
        self._metrics = Metrics() if get_observability().enable_metrics else None
        self._published = -1, 0  # the step, and if it was idle, a count that rises with each fault

    def figures(self) -> dict[str, Any]:
        stats = [queue.pool.stats() for queue in self._queues]
        reserves = self.admission.forecaster.reserves if self.admission and self._scheduler.running_reqs else {}
        return {
            "decode_reserve": self.admission is not None,
            "reserve_tokens": reserves.get("window", max(reserves.values(), default=0)),
            "max_running_requests": self._scheduler.get_max_running_requests(),
            "skipped_checkpoints": self._slots.num_skipped if self._slots else 0,
            "occupancy": self._counts.occupancy(),
            "waiting": self._waiting(),
            "faults": dict(self.recovery.faults),
            "recomputed_requests": self.recovery.num_recomputed,
            "resets": self.recovery.num_resets,
            "launches": sum(pool.launches for pool in stats),
            "host_syncs": sum(pool.host_syncs for pool in stats),
        }

    def _waiting(self) -> dict[str, int]:
        """The queue's length, under the reason that its first request waits for."""
        scheduler = self._scheduler
        if not (num_waiting := len(scheduler.waiting_queue)):
            return {}
        if self.admission and (refusal := self.admission.line.refusal):
            return {f"{refusal.pool}_{'growth' if refusal.for_growth else 'prompt'}": num_waiting}
        at_limit = not scheduler.req_to_token_pool.available_size()
        at_limit |= len(scheduler.running_reqs) >= scheduler.get_max_running_requests()
        return {"running_limit" if at_limit else "other": num_waiting}

    def publish(self, *, idle: bool) -> None:
        """Update the metrics every few steps, and when the work runs out or a fault is found then."""
        if self._metrics is not None:
            step = self._scheduler.forward_ct
            now = step, idle and self.recovery.faults.total() + self.recovery.num_resets + 1
            if step >= self._published[0] + _STEPS_BETWEEN_METRICS or (idle and now != self._published):
                self._metrics.publish(self.figures())
                self._published = now
