"""Measures allocator work inside a scheduler process, the same way with the plugin and without. Needs SGLang."""

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from time import thread_time_ns
from typing import Any

import torch
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator

from fusedpool.bench.counting import OperatorCounter, watch_pools, watch_triton
from fusedpool.bench.trial import Counts
from fusedpool.sglang import decode
from fusedpool.sglang.frees import SchedulerQueue
from fusedpool.sglang.rank import queues_of

WARMING, TIMING, COUNTING = range(3)
_VERBS = ("alloc", "free", "set_full_to_swa", "clear_full_to_swa")
_HOST_LENGTHS = {"alloc_extend": (1, 3), "alloc_decode": (1,)}  # which arguments stay on the host


class Probe:
    def __init__(self, scheduler: Any, report: Path) -> None:
        self._report = report
        self._phase, self._inside = WARMING, False
        self._nanoseconds = self._steps = 0
        self._counts = Counts()
        allocator = scheduler.token_to_kv_pool_allocator
        self._pools = [queue.pool for queue in queues_of(allocator)]
        self._on_gpu = torch.device(allocator.device).type != "cpu"
        sides = [part for part in vars(allocator).values() if isinstance(part, BaseTokenToKVPoolAllocator)]
        for part in filter(None, (allocator, *sides, allocator.state_slots)):
            for name in dir(type(part)):
                if (name.startswith(_VERBS) or name.endswith("available_size")) and callable(getattr(type(part), name)):
                    self._watch(part, name)
        for name in ("free_units", "free_token_rows", "free_owner_rows", "free_state_slots", "advance"):
            self._watch(scheduler.tree_cache.kv_storage(), name)
        self._watch(scheduler.tree_cache, "free_kv_row")
        self._watch(ScheduleBatch, "maybe_evict_swa")
        for name in ("flush", "tick", "step"):
            self._watch(SchedulerQueue, name)
        for name in ("evict_decoding", "evict_due"):
            self._watch(decode, name)

    def _watch(self, owner: Any, name: str) -> None:
        method = getattr(owner, name)

        @wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return method(*args, **kwargs)
            self._inside, began = True, thread_time_ns()
            try:
                return self._count(name, method, args, kwargs) if self._phase == COUNTING else method(*args, **kwargs)
            finally:
                self._nanoseconds += (thread_time_ns() - began) * (self._phase == TIMING)
                self._inside = False

        setattr(owner, name, watched)

    def _count(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        counts, on_host = self._counts, [args[place] for place in _HOST_LENGTHS.get(name, ())]
        with (
            watch_pools(counts, self._pools),
            watch_triton(counts),
            OperatorCounter(counts, on_host, on_gpu=self._on_gpu),
        ):
            return method(*args, **kwargs)

    def step(self) -> None:
        self._steps += self._phase == TIMING

    def end_pass(self) -> None:
        self._phase += 1
        if self._phase > COUNTING and torch.distributed.get_rank() == 0:
            found = {"active": bool(self._pools), "allocator_ms": self._nanoseconds / 1e6, "steps": self._steps}
            self._report.write_text(json.dumps({**found, **vars(self._counts)}))


def run_probed_scheduler(report: Path, *args: Any, **kwargs: Any) -> None:
    kind = scheduler_module.Scheduler
    run_event_loop, flush_cache = kind.run_event_loop, kind.flush_cache

    def probed_loop(scheduler: Any) -> None:
        scheduler.probe, run_batch = Probe(scheduler, report), scheduler.run_batch

        def counted_batch(*args: Any, **kwargs: Any) -> Any:
            scheduler.probe.step()
            return run_batch(*args, **kwargs)

        scheduler.run_batch = counted_batch
        run_event_loop(scheduler)

    def probed_flush(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if flushed := flush_cache(scheduler, *args, **kwargs):
            scheduler.probe.end_pass()
        return flushed

    kind.run_event_loop, kind.flush_cache = probed_loop, probed_flush
    scheduler_module.run_scheduler_process(*args, **kwargs)
