"""Runs inside each scheduler process. At every cache flush it audits the pools and writes down what it has seen."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from tests.sglang import stand_ins


def run_watched_scheduler(server_args, *args, **kwargs):
    from sglang.srt.managers import scheduler
    from sglang.srt.runtime_context import get_schedule

    stand_ins.install_for(server_args)

    run_batch, flush_cache = scheduler.Scheduler.run_batch, scheduler.Scheduler.flush_cache
    decode_sizes, steps = [], []

    def watched_run_batch(self, batch, *args, **kwargs):
        steps.append(batch.forward_mode.is_decode())
        if steps[-1]:
            decode_sizes.append(batch.batch_size())
            if os.environ.get("PLANT_DOUBLE_FREE") and len(decode_sizes) in (3, 9):
                allocator = self.token_to_kv_pool_allocator
                allocator.free_segment(allocator.free_pages[-1:] * allocator.page_size, start_pos=0)
        return run_batch(self, batch, *args, **kwargs)

    def watched_flush_cache(self, *args, **kwargs):
        allocator = self.token_to_kv_pool_allocator
        parts = [part for part in (allocator, allocator.state_slots) if part is not None]
        queues = [part.frees for part in parts if hasattr(part, "frees")]
        seen = {
            "allocators": [type(part).__name__ for part in parts],
            "pools": [asdict(queue.pool.stats()) for queue in queues],
            "steps": len(steps),
            "overlap": get_schedule().launches_before_result,
            "peak_batch": max(decode_sizes, default=0),
            "mean_batch": sum(decode_sizes) / max(len(decode_sizes), 1),
        }
        for queue in queues:
            queue.settle()
            queue.pool.audit()
        Path(f"{os.environ['WATCH_REPORT']}.rank{torch.distributed.get_rank()}").write_text(json.dumps(seen))
        return flush_cache(self, *args, **kwargs)

    scheduler.Scheduler.run_batch, scheduler.Scheduler.flush_cache = watched_run_batch, watched_flush_cache
    scheduler.run_scheduler_process(server_args, *args, **kwargs)
