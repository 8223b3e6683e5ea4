"""Small traces, and replays of them that must end clean."""

import numpy as np

from fusedpool.replay.config import Config, choose_sizes
from fusedpool.replay.memory import Memory
from fusedpool.replay.record import Record
from fusedpool.replay.report import run_replay
from fusedpool.replay.scheduler import Scheduler
from fusedpool.replay.trace import BLOCK_TOKENS, Trace
from fusedpool.replay.traces.cells import parse_prefixes


def trace_of(*requests):
    """From (arrival, prompt, output) triples, or with each request's hash ids as a fourth."""
    arrivals, prompts, outputs, *ids = zip(*sorted(requests, key=lambda request: request[0]), strict=True)
    prefixes = (
        [parse_prefixes(list(map(str, h)), n // BLOCK_TOKENS) for h, n in zip(*ids, prompts, strict=True)]
        if ids
        else None
    )
    return Trace("test", np.array(arrivals, float), np.array(prompts), np.array(outputs), prefixes)


def verified(trace, **options):
    return run_replay(trace, Config(verify=True, **options))[0]


def replay(trace, **options):
    report = verified(trace, **options)
    assert not report.failed, report
    return report


def build(trace, config):
    sizes = choose_sizes(trace, config)
    memory, record = Memory(config, sizes), Record(trace, sizes.capacities)
    return Scheduler(trace, config, sizes, memory, record), memory, record
