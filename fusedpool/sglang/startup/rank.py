"""What a rank says of its features, in `/server_info` and `/metrics`."""

import time
from typing import Any

from sglang.srt.runtime_context import get_observability

from fusedpool.sglang import Method, hooks_on
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features import Feature
from fusedpool.sglang.protocols import Allocator, Scheduler
from fusedpool.sglang.startup.hooks import install
from fusedpool.sglang.startup.metrics import Metrics

_STEPS_BETWEEN_METRICS = 32
_IDLE_SECONDS_BETWEEN_METRICS = 1
_SCHEDULER = "managers.scheduler.Scheduler"


class Rank:
    """`off` has the reason for each feature that does not serve, and `reason` says why if none does."""

    def __init__(self, on: dict[str, Feature], off: dict[str, str], reason: str | None) -> None:
        self._features, self._reason = list(on.values()), reason
        self._reasons: dict[str, str | None] = {**dict.fromkeys(on), **off}
        self._metrics: Metrics | None = None
        self._published_step, self._published_time = 0, 0.0  # the last step that was published, and when if idle

    def publish_on(self, allocator: Allocator) -> None:
        allocator.fusedpool_rank = self
        install(hooks_on(_SCHEDULER, get_internal_state))
        if get_observability().enable_metrics:
            self._metrics = Metrics(self._reason, self._reasons)
            if self._features and (missed := install(hooks_on(_SCHEDULER, process_batch_result, maybe_sleep_on_idle))):
                raise RuntimeError(f"the hook on {missed[0]} did not take")

    def status(self, scheduler: Scheduler) -> dict[str, Any]:
        """The `fusedpool` object of `/server_info`."""
        features = {name: {"on": reason is None, "reason": reason} for name, reason in self._reasons.items()}
        found = {"active": self._reason is None, "reason": self._reason, "features": features}
        if self._features:
            found |= _figures_of(scheduler)
        for feature in self._features:
            found |= feature.figures(scheduler)
        return found

    def refresh_metrics(self, scheduler: Scheduler, *, idle: bool) -> None:
        is_due = scheduler.forward_ct >= self._published_step + (1 if idle else _STEPS_BETWEEN_METRICS)
        is_due |= idle and time.monotonic() >= self._published_time + _IDLE_SECONDS_BETWEEN_METRICS
        if self._metrics and is_due:
            self._metrics.publish(self.status(scheduler))
            self._published_step, self._published_time = scheduler.forward_ct, time.monotonic() if idle else 0


def _figures_of(scheduler: Scheduler) -> dict[str, Any]:
    """The figures of any server. Those that belong to a feature are as they would be with that feature off."""
    at_limit = len(scheduler.running_reqs) >= scheduler.get_max_running_requests()
    cause = "running_limit" if at_limit or not scheduler.req_to_token_pool.available_size() else "other"
    return {
        "max_running_requests": scheduler.get_max_running_requests(),
        "occupancy": counts_of(scheduler.token_to_kv_pool_allocator, scheduler.tree_cache).occupancy(),
        "waiting": {cause: len(scheduler.waiting_queue)} if len(scheduler.waiting_queue) else {},
        "decode_reserve": False,
        "faults": {},
        **dict.fromkeys(("reserve_tokens", "skipped_checkpoints", "recomputed_requests", "resets"), 0),
        **dict.fromkeys(("launches", "host_syncs"), 0),
    }


def rank_of(scheduler: Scheduler) -> Rank | None:
    return getattr(scheduler.token_to_kv_pool_allocator, "fusedpool_rank", None)


def get_internal_state(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    answer = original(scheduler, *args, **kwargs)
    if rank := rank_of(scheduler):
        answer.internal_state["fusedpool"] = rank.status(scheduler)
    return answer


def process_batch_result(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.refresh_metrics(scheduler, idle=False)
    return original(scheduler, *args, **kwargs)


def maybe_sleep_on_idle(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.refresh_metrics(scheduler, idle=True)
    return original(scheduler, *args, **kwargs)
