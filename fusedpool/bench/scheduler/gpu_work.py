"""Counts the launches, copies and host syncs of each whole scheduler step, by kind of step. Needs SGLang."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer

from fusedpool.bench.counting import WorkCounter
from fusedpool.bench.patching import around
from fusedpool.bench.scheduler.clock import UNBILLED, Clock
from fusedpool.bench.scheduler.job import KINDS, StepCounts
from fusedpool.pools.base import Pool


class StepCounter:
    """A step runs from the end of one `run_batch` to the end of the next.

    So a step holds both a request's finish, where stock frees, and the next allocation, where fusedpool frees.
    Make the counter before the scheduler, so that it sees which tensors are put on the device.
    """

    def __init__(self, clock: Clock, *, on_cpu: bool) -> None:
        self.by_kind: dict[str, StepCounts] = {}
        self.work = WorkCounter(on_cpu=on_cpu, paused=lambda: clock.account == UNBILLED)
        self._finishes = 0
        self._evicted: dict[str, int] = {}  # tokens, by request id
        self._recent: deque[str] = deque(maxlen=3)  # Under overlap, a step's result is processed two steps later.
        self._lifetime = ExitStack()  # never closed
        self._lifetime.enter_context(self.work.active())

    def start(self, pools: Sequence[Pool]) -> None:
        self.work.start(pools)
        around(Scheduler, "run_batch", self._run_batch)
        around(RequestRetirer, "release", self._release)

    def _release(self, release: Any, *args: Any, **kwargs: Any) -> Any:
        self._finishes += 1
        return release(*args, **kwargs)

    def _run_batch(self, run_batch: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        kind = self._kind_of(batch)
        result = run_batch(scheduler, batch, *args, **kwargs)
        self.by_kind.setdefault(kind, StepCounts()).add_step(self.work.take())
        return result

    def _kind_of(self, batch: Any) -> str:
        finishes, self._finishes = self._finishes, 0
        evicted = {req.rid: sum(req.kv.window_evicted_seqlens.values()) for req in batch.reqs}
        evicts = any(length > self._evicted.get(rid, 0) for rid, length in evicted.items())
        self._evicted.update(evicted)
        prefill = batch.forward_mode.is_extend()
        self._recent.append("prefill" if prefill else "checkpoint" if any(batch.mamba_track_mask_cpu or ()) else "")
        fits = prefill, finishes, "prefill" in self._recent, evicts, "checkpoint" in self._recent, True
        return next(kind for kind, fitting in zip(KINDS, fits, strict=True) if fitting)
