"""Times a round of requests from inside the scheduler's process, and profiles it where the requests say so."""

import json
import time
from collections import Counter

from tests.gpu_check.engines.clients import Ticket
from tests.gpu_check.engines.host_time import Sampler
from tests.sglang.engines import around, figures_of


def _stop_by_ticket(req, _new_tokens):
    """Random weights would never write a stop token where the traffic wants one."""
    from sglang.srt.managers.req_types import FINISH_MATCHED_TOKEN

    if len(req.output_ids) >= req.stop_at:
        req.finished_reason, req.finished_len = FINISH_MATCHED_TOKEN(matched=2), len(req.output_ids)
    return req.finished()


def _read_ticket(add_request_to_queue, scheduler, req, *args, **kwargs):
    req.stop_at = Ticket.of(req).stop_at
    return add_request_to_queue(scheduler, req, *args, **kwargs)


class Stopwatch:
    """A round starts once every client is queued, so its batches repeat. A flush of the cache ends it.

    The clock stops while Triton compiles. The sides share its cache, so only the first to need a kernel would pay.
    """

    def __init__(self, folder, traced):
        import torch
        from sglang.srt.managers.req import Req
        from sglang.srt.managers.scheduler import Scheduler
        from triton.runtime.jit import JITFunction

        self._folder, self._traced = folder, traced
        self._seen, self._began, self._profile = Counter(), None, "none"
        self._sampler = self._trace = None
        self._req_class, self._usual_stop = Req, Req._check_token_based_finish
        around(Scheduler, "_add_request_to_queue", _read_ticket)
        around(Scheduler, "ingest_requests", self._start)
        around(Scheduler, "run_batch", self._count)
        around(Scheduler, "process_batch_result", self._lap)
        around(Scheduler, "flush_cache", self._end)
        around(torch.cuda.Event, "synchronize", self._wait)
        around(JITFunction, "_do_compile", self._compile)

    def _start(self, ingest_requests, scheduler):
        ingest_requests(scheduler)
        if self._began is not None or not scheduler.waiting_queue:
            return
        ticket = Ticket.of(scheduler.waiting_queue[0])
        while len(scheduler.waiting_queue) < ticket.count:
            ingest_requests(scheduler)
        self._req_class._check_token_based_finish = _stop_by_ticket if ticket.stop_at else self._usual_stop
        self._profile, self._sampler = ticket.profile, Sampler() if ticket.profile == "host" else None
        self._began = time.perf_counter()

    def _count(self, run_batch, scheduler, batch, *args, **kwargs):
        seen = self._seen
        if self._profile == "device":
            self._switch_trace(seen["passes"])
        seen["passes"] += 1
        if batch.forward_mode.is_extend():
            seen["prefills"] += 1
            seen["prefilled"] += batch.extend_num_tokens
        else:
            seen["decoded"] += len(batch.reqs)
        return run_batch(scheduler, batch, *args, **kwargs)

    def _switch_trace(self, passes):
        import torch

        if passes == self._traced.start:
            self._trace = torch.profiler.profile(with_stack=False)
            self._trace.start()
        elif passes == self._traced.stop:
            self._trace.stop()
            self._trace.export_chrome_trace(str(self._folder / "trace.json"))

    def _lap(self, process_batch_result, *args, **kwargs):
        process_batch_result(*args, **kwargs)
        self._seen["seconds"] = time.perf_counter() - self._began

    def _wait(self, synchronize, event):
        began = time.perf_counter()
        synchronize(event)
        if self._began is not None:
            self._seen["seconds_waited"] += time.perf_counter() - began

    def _compile(self, do_compile, *args, **kwargs):
        import torch

        if self._began is None:
            return do_compile(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # Passes that are already queued must not run off the clock.
        began = time.perf_counter()
        kernel = do_compile(*args, **kwargs)
        self._began += time.perf_counter() - began
        return kernel

    def _end(self, flush_cache, scheduler, *args, **kwargs):
        if scheduler.is_fully_idle():
            more = {
                "host": self._sampler and self._sampler.stop(),
                "pool_tokens": scheduler.max_total_num_tokens,
                "fusedpool": figures_of(scheduler),
            }
            (self._folder / "round.json").write_text(json.dumps({"seconds_waited": 0, **self._seen, **more}))
            self._seen, self._began, self._sampler = Counter(), None, None
        return flush_cache(scheduler, *args, **kwargs)
