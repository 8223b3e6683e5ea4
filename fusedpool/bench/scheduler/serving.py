"""One engine's run: the client's half, and the scheduler's. Needs SGLang."""

import json
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer

from fusedpool.bench.harness import SIDES, RunFailed
from fusedpool.bench.patching import around
from fusedpool.bench.scheduler import cpu_server, gpu_host
from fusedpool.bench.scheduler.clock import MEMORY, REST, UNBILLED, Clock, Turns
from fusedpool.bench.scheduler.gpu_work import StepCounter
from fusedpool.bench.scheduler.job import Job, Run
from fusedpool.bench.scheduler.set_ups import STOP, request_id
from fusedpool.bench.scheduler.stubs import Stage
from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.startup.rank import rank_of

_STEPS_PER_TURN = 32
_SERVER = {
    "host": "127.0.0.1",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "log_level": "warning",
}


def serve(job: Job, side: str, folder: Path) -> Run:
    """Call in a process of its own. `folder` has a named pipe for each side."""
    server = {**job.server, **_SERVER}
    for argument, config in job.configs.items():
        (model := folder / f"{side}-{argument}").mkdir()
        (model / "config.json").write_text(json.dumps(config))
        server[argument] = str(model)
    if server["device"] == "cpu":
        server = cpu_server.prepare(server, counting=job.counting)
    # The prompts are left out, so that they are not sent to the scheduler's process.
    probe = partial(_Probe, replace(job, requests=()), len(job.requests), side, folder)

    class Stubbed(Engine):  # type: ignore[misc]
        run_scheduler_process_func = staticmethod(partial(_run_scheduler, probe))

    engine = Stubbed(**server)
    answers = engine.generate(
        input_ids=[request.prompt for request in job.requests],
        rid=[
            request_id(index, request.arrival, request.tokens_before_stop, request.follows)
            for index, request in enumerate(job.requests)
        ],
        sampling_params=[
            {"temperature": 0, "max_new_tokens": request.asked_tokens, "stop_token_ids": [STOP]}
            for request in job.requests
        ],
    )
    while not engine.flush_cache().success:
        time.sleep(0.05)
    engine.shutdown()
    run: Run = pickle.loads((folder / f"{side}.measured").read_bytes())
    run.retractions = sum(answer["meta_info"].get("num_retractions", 0) for answer in answers)
    run.outputs = [len(answer["output_ids"]) for answer in answers]
    return run


def _run_scheduler(probe: Callable[[], object], *args: Any, **kwargs: Any) -> None:
    probe()
    run_scheduler_process(*args, **kwargs)


def _describe_pools(scheduler: Any) -> dict[str, Any]:
    allocator, runner = scheduler.token_to_kv_pool_allocator, scheduler.tp_worker.model_runner
    return {
        "allocator": type(allocator).__name__,
        "kv_pool": type(runner.token_to_kv_pool).__name__,
        "kv_dtype": str(runner.kv_cache_dtype).removeprefix("torch."),
        "request_pool": type(scheduler.req_to_token_pool).__name__,
        "page_size": allocator.page_size,
        "window": runner.sliding_window_size,
        "max_total_tokens": scheduler.max_total_num_tokens,
    }


class _Probe:
    """Times a scheduler, or counts its GPU work. A cache flush makes it report."""

    def __init__(self, job: Job, num_requests: int, side: str, folder: Path) -> None:
        on_cpu, counting = job.server["device"] == "cpu", job.counting
        self._side, self._folder, self._goes_first = side, folder, side == job.first
        self._takes_turns = on_cpu and not counting
        self._turns: Turns | None = None
        self._clock = clock = Clock()
        self._nanoseconds = [0, 0, 0]
        self._charged: dict[str, int] = {}
        self._pools: dict[str, Any] = {}
        self._stage = Stage(num_requests, clock, self._start)
        self._counter = StepCounter(clock, on_cpu=on_cpu) if counting else None
        self._driver = gpu_host.Driver(clock, self._counter.work.note_kernel if self._counter else lambda name: None)
        if on_cpu:
            gpu_host.pose_as_gpu(self._driver)
        if on_cpu and not counting:
            gpu_host.unbill_large_operators(self._driver)
        clock.bill(REST, Scheduler, "run_batch")  # inside any hook that a plugin will put around it
        around(Scheduler, "flush_cache", self._report)

    def _start(self, scheduler: Any) -> None:
        """By now the plugin has applied its hooks, so these wrappers stand outside them."""
        pools = [watch.pool for watch in watches_of(scheduler.token_to_kv_pool_allocator)]
        if self._side == "ours" and rank_of(scheduler) is None:  # A plugin that has loaded is strict.
            raise RunFailed("SGLang did not load the plugin; `fusedpool doctor` says why")
        clock, self._pools = self._clock, _describe_pools(scheduler)
        if self._counter:
            self._counter.start(pools)
        for owner, name in (
            (ScheduleBatch, "check_decode_mem"),
            (ScheduleBatch, "prepare_for_decode"),
            (RequestRetirer, "release"),
            (Scheduler, "run_batch"),
        ):
            clock.bill(MEMORY, owner, name)
        around(Scheduler, "process_batch_result", self._lap)
        if self._takes_turns and torch.distributed.get_rank() == 0:
            (other,) = set(SIDES) - {self._side}
            self._turns = Turns(self._folder / self._side, self._folder / other, first=self._goes_first)
        self._driver.charged.clear()
        clock.reset()

    def _lap(self, process: Any, *args: Any, **kwargs: Any) -> None:
        process(*args, **kwargs)
        earlier = self._clock.switch(UNBILLED)
        # Idling after the last result is no part of a step.
        self._nanoseconds, self._charged = list(self._clock.nanoseconds), dict(self._driver.charged)
        if self._turns and self._stage.load.passes % _STEPS_PER_TURN == 0:
            self._turns.give_way()
        self._clock.switch(earlier)

    def _report(self, flush_cache: Any, *args: Any, **kwargs: Any) -> Any:
        if self._turns:
            self._turns.leave()
        if torch.distributed.get_rank() == 0:
            spent = self._nanoseconds
            run = Run(
                load=self._stage.load,
                step_ns=spent[REST] + spent[MEMORY],
                memory_ns=spent[MEMORY],
                counts=self._counter.by_kind if self._counter else {},
                charged=self._charged,
                pools=self._pools,
            )
            (self._folder / f"{self._side}.measured").write_bytes(pickle.dumps(run))
        return flush_cache(*args, **kwargs)
