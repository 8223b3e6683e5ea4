"""python -m tests.sglang.agreement: seeded workloads in a replay, and on SGLang's real scheduler at the replay's flags.

The model is stubbed out, and both clocks count forward passes, so the figures repeat exactly.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedpool.bench.scheduler.clock import Clock
from fusedpool.bench.scheduler.set_ups import STOP, TOKEN, request_id
from fusedpool.replay.config import Config, choose_sizes, context_length, least_sizes
from fusedpool.replay.fit import fit_sizes
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import Trace
from fusedpool.replay.traces.reader import read_trace
from tests.sglang.engines import around, running_engine
from tests.sglang.forked import Died, run_forked

KINDS = ("dense", "window", "mamba", "unified")
# "fitted" is what --fit gives. "tight" is a share of that, so that requests queue for long and may be retracted.
ROOMS = ("fitted", "tight", "roomy")
TRAFFIC = ("unrelated", "prefixes", "conversations")
_BLOCK_TOKENS = 16
_IGNORES_EOS = 1 << 20  # stands for a cap of 0 in a log, where 0 means no limit
_MOST_IDLE_LOOKS, _STALL = 500, "SGLang stalled: requests wait, and it runs no pass"
TOLERANCE = 0.1
PASSES = {"step_ms": 1000, "token_us": 0}  # A modelled second is a forward pass.
# With these heads, a state is 37,376 bytes, and a token's KV 256.
_STATE_HEADS, _STATE_TOKENS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}, 146


class Counts(NamedTuple):
    passes: int
    peak_running: int
    retractions: int
    percent_cached: int  # of the prompts' tokens


def draw(seed, traffic="unrelated"):
    """A trace and its settings. Any twelve seeds in a row have each kind of model in each room."""
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    count, prompt, output = rng.choice([32, 64, 96]), rng.choice([40, 150, 600]), rng.choice([20, 60, 150])
    long_tail = rng.random() < 0.5

    def lengths(mean):
        shares = (min(rng.lognormvariate(-0.32, 0.8), 5) if long_tail else rng.uniform(0.5, 1.5) for _ in range(count))
        return np.array([max(round(mean * share), 2) for share in shares])

    prompts, outputs = lengths(prompt), lengths(output)
    # A request stops well before its cap, or reaches it, or has `ignore_eos`.
    endings = [np.full(count, outputs.max() * rng.choice([2, 4])), outputs, np.zeros(count, np.int64)]
    caps = rng.choice([*endings, np.choose(rng.choices(range(3), k=count), endings)])
    gap = rng.choice([0, output / 32, output / 12])
    arrivals = np.cumsum([0] + [rng.expovariate(1) * gap for _ in range(count - 1)]).round()
    config = Config(
        model={"dense": "dense", "window": "swa"}.get(kind, "mamba"),
        unified=kind == "unified",
        page_size=rng.choice([1, 16, 16, 64]),
        window=rng.choice([32, 128, 512]),
        policy=rng.choice(["lazy", "lazy", "eager"]),
        state_tokens=_STATE_TOKENS,
        chunk_tokens=rng.choice([256, 1024, 8192]),
        decode_reserve=kind != "window" or seed // 12 % 3 < 2,  # off in every third dozen
        **PASSES,
    )
    trace = Trace(f"seed {seed}", arrivals, prompts, outputs, caps=caps)
    if traffic != "unrelated":
        trace = _related(trace, rng, traffic)
    room = ROOMS[seed % len(ROOMS)]
    sizes = choose_sizes(trace, config) if room == "roomy" else fit_sizes(trace, config, None).sizes
    if room == "tight":
        share, page = rng.uniform(0.25, 0.6), config.page_size
        capacities = {
            name: max(int(sizes.capacities[name] * share) // (unit := 1 if name == "state" else page) * unit, least)
            for name, least in least_sizes(trace, config).items()
        }
        sizes = replace(sizes, capacities=capacities)
    return trace, config, sizes


def _related(trace, rng, traffic):
    """The same requests behind a few system prompts, or as the turns of conversations, through an AIPerf log."""
    num_systems, num_blocks = rng.choice([1, 4, 12]), rng.choice([8, 20, 50])
    num_sessions = len(trace) // rng.choice([2, 4]) if traffic == "conversations" else len(trace)
    if traffic == "conversations":
        num_blocks = rng.choice([0, 8, 20])
    rows = []
    for request, (arrival, prompt, output, cap) in enumerate(
        zip(*(column.tolist() for column in (trace.arrivals, trace.prompts, trace.outputs, trace.caps)), strict=True)
    ):
        row = {"session_id": request % num_sessions, "input_length": prompt, "output_length": output}
        if request < num_sessions:
            system = rng.randrange(num_systems)
            own_blocks = [f"{request}/{block}" for block in range(prompt // _BLOCK_TOKENS)]
            row["hash_ids"] = [f"system {system}/{block}" for block in range(num_blocks)] + own_blocks
            row |= {"timestamp_s": arrival, "input_length": prompt + num_blocks * _BLOCK_TOKENS}
        rows.append(row | {"max_tokens": cap or _IGNORES_EOS})
    with tempfile.NamedTemporaryFile("w") as log:
        print(*map(json.dumps, rows), sep="\n", file=log, flush=True)
        related = read_trace(log.name, block_tokens=_BLOCK_TOKENS, turn_prompts="new")
    return replace(related, name=trace.name, caps=np.where(related.caps == _IGNORES_EOS, 0, related.caps))


def describe(seed):
    return f"{seed}-{KINDS[seed % len(KINDS)]}-{ROOMS[seed % len(ROOMS)]}"


def compare(trace, config, sizes):
    """The replay's counts, and SGLang's."""
    report, _ = run_replay(trace, config, sizes=sizes)
    assert report.completed == len(trace) and not report.failed
    flags = sglang_flags(trace, config, report)
    env = {"FUSEDPOOL_STRICT": "1", "FUSEDPOOL_DISABLE_RESERVE": str(int(not config.decode_reserve))}
    real, _ = run_forked(serve, trace, config, flags, env=env)
    return Counts(report.steps, report.peak_running, report.retractions, round(100 * report.cache_hit_rate)), real


def disagreements(replayed, real):
    rules = {
        "passes": abs(replayed.passes - real.passes) <= TOLERANCE * real.passes,
        "peak running": abs(replayed.peak_running - real.peak_running) <= TOLERANCE * real.peak_running,
        "retractions": bool(replayed.retractions) == bool(real.retractions),
        "cached": abs(replayed.percent_cached - real.percent_cached) <= TOLERANCE * 100,
    }
    return [name for name, holds in rules.items() if not holds]


def serve(trace, config, flags):
    """Call in a forked process. Of `config`, only what no flag is printed for is used."""
    from sglang.srt.managers.scheduler import Scheduler

    from fusedpool.bench.scheduler.stubs import Stage

    stage, rows_held, idle_looks = Stage(len(trace), Clock()), [0], Counter()

    def counting_rows(run_batch, scheduler, *args, **kwargs):
        rows = scheduler.req_to_token_pool
        rows_held.append(rows.size - rows.available_size())
        return run_batch(scheduler, *args, **kwargs)

    def ending_a_stall(ingest, scheduler, *args, **kwargs):
        idle_looks[stage.load.passes] += bool(scheduler.waiting_queue)
        assert idle_looks[stage.load.passes] < _MOST_IDLE_LOOKS, _STALL
        return ingest(scheduler, *args, **kwargs)

    around(Scheduler, "run_batch", counting_rows)
    around(Scheduler, "ingest_requests", ending_a_stall)
    model, shape = {
        "dense": ("dense", {}),
        "swa": ("swa", {"sliding_window": config.window}),
        "mamba": ("gdn", _STATE_HEADS),
    }[config.model]
    server = {"load_format": "dummy", "json_model_override_args": json.dumps(shape), "log_level": "warning"}
    server["context_length"] = context_length(trace, config)  # for the model's own, which is too short
    server["schedule_conservativeness"] = config.conservativeness
    if config.unified:
        server["attention_backend"] = "triton"
    outputs, caps = trace.outputs.tolist(), config.caps(trace)
    before_stop = (trace.outputs - (trace.outputs < caps)).tolist()  # The stop token is the last of an output.
    asked = [
        {"max_new_tokens": cap, "stop_token_ids": [STOP]} if cap else {"max_new_tokens": output, "ignore_eos": True}
        for cap, output in zip(caps.tolist(), outputs, strict=True)
    ]
    with running_engine(model, server | _parse(flags), lambda _: [stage.load.passes, max(rows_held)]) as (
        engine,
        reports,
    ):
        results = engine.generate(
            input_ids=_prompts(trace, before_stop),
            rid=[
                request_id(place, int(at), before_stop[place], _follows(trace, place))
                for place, at in enumerate(trace.arrivals)
            ],
            sampling_params=[{"temperature": 0, **sampling} for sampling in asked],
        )
        (seen,) = reports()
    assert [len(result["output_ids"]) for result in results] == outputs, "SGLang cut an output short"
    retractions, cached = (
        sum(result["meta_info"].get(name, 0) for result in results) for name in ("num_retractions", "cached_tokens")
    )
    return Counts(*seen, retractions, round(100 * cached / int(trace.prompts.sum())))


def _follows(trace, request):
    return None if trace.follows is None or trace.follows[request] < 0 else int(trace.follows[request])


def _prompts(trace, before_stop):
    """Token ids that are the same where the trace's keys are. A next turn repeats the stubbed model's answer."""
    rng, tokens, prompts = random.Random(0), range(3, 512), {}
    blocks = defaultdict(lambda: rng.choices(tokens, k=trace.block_tokens))
    for request in np.argsort(trace.prompts, kind="stable").tolist() if trace.prefixes else range(len(trace)):
        length = int(trace.prompts[request])
        if (last := _follows(trace, request)) is not None:
            start = [*prompts[last], *[TOKEN] * before_stop[last], *[STOP] * (trace.outputs[last] - before_stop[last])]
        else:
            keys = trace.prefixes[request][: length // trace.block_tokens].tolist() if trace.prefixes else []
            start = [token for key in keys for token in blocks[key]]
        prompts[request] = start + rng.choices(tokens, k=length - len(start))
    return [prompts[request] for request in range(len(trace))]


def _parse(flags):
    """By SGLang's own parser."""
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    plain, given = (vars(parser.parse_args(["--model-path", "-", *words])) for words in ([], flags.split()))
    return {name: value for name, value in given.items() if value != plain[name]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=12, help="how many workloads to draw")
    parser.add_argument("--traffic", choices=TRAFFIC, default=TRAFFIC[0], help="what the requests have in common")
    options = parser.parse_args()
    print("Each pair is the replay, then SGLang.")
    print(f"{'workload':20}" + "".join(f"{name:>15}" for name in Counts._fields))
    agreed = 0
    for seed in range(options.first, options.first + options.count):
        try:
            replayed, real = compare(*draw(seed, options.traffic))
        except Died as error:
            if _STALL not in str(error):
                raise
            print(f"{describe(seed):20}  DIFFERS: {_STALL}", flush=True)
            continue
        pairs = "".join(f"{ours:9} {theirs:5}" for ours, theirs in zip(replayed, real, strict=True))
        apart = disagreements(replayed, real)
        print(f"{describe(seed):20}{pairs}" + "".join(f"  DIFFERS: {name}" for name in apart), flush=True)
        agreed += not apart
    print(f"{agreed} of {options.count} agree")
    sys.exit(agreed < options.count)


if __name__ == "__main__":
    main()
