"""Starts an `sglang.Engine` on a tiny model, and lets a test look inside its schedulers. For forked processes."""

import json
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from fusedpool.bench.patching import around

SERVER = {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 2048,
    "max_running_requests": 8,
    "context_length": 512,
    "mem_fraction_static": 0.5,
    "log_level": "info",
}


def model_path(name):
    return str(Path(sys.prefix, "models", name))


def figures_of(scheduler):
    """The plugin's part of `/server_info`, or nothing where no feature serves."""
    rank = getattr(scheduler.token_to_kv_pool_allocator, "fusedpool_rank", None)
    return status if rank and (status := rank.status(scheduler))["active"] else {}


@contextmanager
def running_engine(model, server, report):
    """Gives the engine, and a function that returns `report(scheduler)` of each rank once all are idle."""
    import torch
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.scheduler import Scheduler

    with tempfile.TemporaryDirectory() as folder:

        def reporting(flush_cache, scheduler, *args, **kwargs):
            if kwargs.get("pp_all_idle") or scheduler.is_fully_idle():
                Path(folder, str(torch.distributed.get_rank())).write_text(json.dumps(report(scheduler)))
            return flush_cache(scheduler, *args, **kwargs)

        def reports():
            while not engine.flush_cache().success:
                time.sleep(0.05)
            return [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]

        around(Scheduler, "flush_cache", reporting)
        engine = Engine(model_path=model_path(model), **{**SERVER, **server})
        try:
            yield engine, reports
        finally:
            engine.shutdown()
