"""A rank whose features have been chosen: starts them with the scheduler, and reports on them."""

import time
from typing import Any

from sglang.srt.runtime_context import get_observability

from fusedpool.sglang import Method, hooks_on
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features import Feature
from fusedpool.sglang.protocols import Allocator, Scheduler
from fusedpool.sglang.startup.hooks import install
from fusedpool.sglang.startup.metrics import Metrics, publish_status

_STEPS_BETWEEN_METRICS = 32
_IDLE_SECONDS_BETWEEN_METRICS = 1
_SCHEDULER = "managers.scheduler.Scheduler"


class Rank:
    """`off` has the reason for each feature that does not serve, and `reason` says why if none does."""

    def __init__(self, on: dict[str, Feature], off: dict[str, str], reason: str | None) -> None:
        self._features, self._reason = list(on.values()), reason
        self._reasons: dict[str, str | None] = {**dict.fromkeys(on), **off}
        self._metrics: Metrics | None = None
        self._busy_step = 0  # when metrics were last published while busy
        self._idle_step, self._idle_time = -1, 0.0  # and while idle

    def attach(self, allocator: Allocator) -> None:
        """Hooks find a rank's state on its allocator, which the scheduler, its batches and its cache all name."""
        allocator.fusedpool_rank = self
        install(hooks_on(_SCHEDULER, get_internal_state))
        if get_observability().enable_metrics:
            publish_status(self._reason, self._reasons)
            if self._features and (missed := install(hooks_on(_SCHEDULER, process_batch_result, maybe_sleep_on_idle))):
                raise RuntimeError(f"the hook on {missed[0]} did not take")

    def start(self, scheduler: Scheduler) -> None:
        for feature in self._features:
            feature.start(scheduler)
        if self._features and get_observability().enable_metrics:
            self._metrics = Metrics()

    def status(self, scheduler: Scheduler) -> dict[str, Any]:
        """The `fusedpool` object of `/server_info`."""
        features = {name: {"on": reason is None, "reason": reason} for name, reason in self._reasons.items()}
        found = {"active": self._reason is None, "reason": self._reason, "features": features}
        if self._features:
            found |= _figures_of(scheduler)
        for feature in self._features:
            found |= feature.figures(scheduler)
        return found

    def publish_when_busy(self, scheduler: Scheduler) -> None:
        if self._metrics and scheduler.forward_ct >= self._busy_step + _STEPS_BETWEEN_METRICS:
            self._metrics.publish(self.status(scheduler))
            self._busy_step = scheduler.forward_ct

    def publish_when_idle(self, scheduler: Scheduler) -> None:
        is_stale = time.monotonic() >= self._idle_time + _IDLE_SECONDS_BETWEEN_METRICS
        if self._metrics and (is_stale or scheduler.forward_ct != self._idle_step):
            self._metrics.publish(self.status(scheduler))
            self._idle_step, self._idle_time = scheduler.forward_ct, time.monotonic()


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


def run_event_loop(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.start(scheduler)
    return original(scheduler, *args, **kwargs)


def get_internal_state(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    answer = original(scheduler, *args, **kwargs)
    if rank := rank_of(scheduler):
        answer.internal_state["fusedpool"] = rank.status(scheduler)
    return answer


def process_batch_result(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.publish_when_busy(scheduler)
    return original(scheduler, *args, **kwargs)


def maybe_sleep_on_idle(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if rank := rank_of(scheduler):
        rank.publish_when_idle(scheduler)
    return original(scheduler, *args, **kwargs)


HOOKS = hooks_on(_SCHEDULER, run_event_loop)  # Every feature needs this one.
