"""`python -m tests.gpu_check.engines.race DEVICE STEP`: times a whole engine, stock beside ours.

Each side is an engine with its model, graphs and overlap. The two start and warm up together, and then take turns.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median

from fusedpool.admission.outlook import TOKENS_PER_PASS
from fusedpool.sglang.startup.status import DISABLE, STRICT
from tests.gpu_check import stages
from tests.gpu_check.engines import clients, device_time, host_time
from tests.gpu_check.engines.set_ups import RACES, server_arguments
from tests.gpu_check.engines.stopwatch import Stopwatch
from tests.gpu_check.report import tell
from tests.sglang import forked

SIDES = {"stock": {DISABLE: "1"}, "ours": {DISABLE: "0", STRICT: "1"}}
_TURNS = "ours", "stock"  # Any cost of going first is ours.
_LOADING, _TIMING = 1, 2  # the step's stages
_WARM_UP_SHARE = 6  # It serves one in so many clients of the first traffic.
_WARM_UP_SEED, _SEED = 4, 5


def _run_scheduler(folder, traced, both, *args, **kwargs):
    from sglang.srt.managers.scheduler import run_scheduler_process

    Stopwatch(folder, traced)
    both.wait()
    stages.wait_for(_LOADING)  # Imports are most of an engine's start, and they need no GPU memory.
    run_scheduler_process(*args, **kwargs)


def _serve(engine, folder, traffic, seed, profile="none"):
    """One round. Returns what the stopwatch saw, and what the clients did."""
    answered = clients.send(engine, traffic, seed, profile)
    while not engine.flush_cache().success:
        time.sleep(0.02)
    return json.loads((folder / "round.json").read_text()) | answered


def _run_side(device, race, folder, side, both, results):
    """Sends each of its rounds to `results`, in the order that `run` reads them."""
    os.environ.update(SIDES[side])
    from sglang.srt.entrypoints.engine import Engine

    class Timed(Engine):
        run_scheduler_process_func = staticmethod(partial(_run_scheduler, folder, race.traced, both))

    def in_turn(traffic, profile="none"):
        for whose in _TURNS:
            if whose == side:
                results.send(_serve(engine, folder, traffic, _SEED, profile))
            both.wait()

    (model := folder / "model").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(race.model))
    engine = Timed(model_path=str(model), **server_arguments(device, race.server))
    try:
        first = race.traffics[0]
        _serve(engine, folder, first._replace(count=max(first.count // _WARM_UP_SHARE, 2)), _WARM_UP_SEED)
        both.wait()
        stages.wait_for(_TIMING)
        for traffic in race.traffics:
            for _ in range(race.rounds):
                in_turn(traffic)
        if race.traced:
            in_turn(first, "host")
            in_turn(first, "device")
    finally:
        engine.shutdown()


def _work(seen):
    return seen["passes"] + (seen["prefilled"] + seen["decoded"]) / TOKENS_PER_PASS


def table(traffic, rounds):
    """`rounds` has a list for each side. Times are medians, and counts are the last round's."""
    seconds = {side: [seen["seconds"] for seen in rounds[side]] for side in SIDES}
    gain = median(seconds["stock"]) / median(seconds["ours"])
    lines = [f"{gain:.2f}x, and {_work(rounds['stock'][-1]) / _work(rounds['ours'][-1]):.2f}x by work: {traffic}"]
    for side, times in seconds.items():
        last = rounds[side][-1]
        waited = median(seen["seconds_waited"] / seen["seconds"] for seen in rounds[side])
        lines.append(
            f"  {side:5} {last['tokens'] / median(times):7.0f} tokens/s ({min(times):.2f} to {max(times):.2f} s), "
            f"{last['passes']} passes, {last['prefills']} prefills of {last['prefilled']} tokens, "
            f"{last['decoded'] / (last['passes'] - last['prefills']):.0f} running, {last['retractions']} retracted, "
            f"the host waits {waited:.0%}"
        )
    return "\n".join(lines)


def problems(race, rounds):
    """Why these rounds are no fair race, if they are not."""
    stock, ours = rounds["stock"], rounds["ours"]
    pool_tokens, wanted = min(seen["pool_tokens"] for seen in stock + ours), race.server["max_total_tokens"]
    faults = ours[-1]["fusedpool"] and ours[-1]["fusedpool"]["faults"]
    checks = {
        "a side wrote more or fewer tokens than the traffic has": any(
            seen["tokens"] != seen["tokens_wanted"] for seen in stock + ours
        ),
        f"a side found memory for only {pool_tokens} of its {wanted} tokens": pool_tokens < wanted,
        "SGLang did not load the plugin": not ours[-1]["fusedpool"],
        "the plugin served on stock's side too": stock[-1]["fusedpool"],
        f"the pools met faults: {faults}": faults,
    }
    return [problem for problem, is_so in checks.items() if is_so]


def run(device, race):
    """Tells each result as soon as both sides have it. Returns the problems."""
    both, pipes, found = multiprocessing.Barrier(len(SIDES)), {}, []
    with tempfile.TemporaryDirectory() as name:
        processes = {}
        for side in SIDES:
            pipes[side], results = multiprocessing.Pipe(duplex=False)
            arguments = device, race, Path(name, side), side, both, results
            processes[side] = multiprocessing.Process(target=_run_side, args=arguments)
            processes[side].start()

        def next_round(side):
            # Sides end only after the last turn, so one that ends before this round is sent has failed.
            ended = wait([pipes[side], *(process.sentinel for process in processes.values())])
            if not pipes[side].poll():
                for process in processes.values():
                    process.terminate()
                failed = [side for side, process in processes.items() if process.sentinel in ended]
                sys.exit(f"error: the engine failed on this side: {', '.join(failed)}")
            return pipes[side].recv()

        for traffic in race.traffics:
            turns = [{side: next_round(side) for side in SIDES} for _ in range(race.rounds)]
            rounds = {side: [turn[side] for turn in turns] for side in SIDES}
            tell(table(traffic, rounds))
            found += problems(race, rounds)
        if race.traced:
            tell(host_time.table({side: next_round(side) for side in SIDES}))
            for side in SIDES:
                next_round(side)
                trace = json.loads(Path(name, side, "trace.json").read_text())
                tell(device_time.summary(side, trace, len(race.traced)))
        for process in processes.values():
            process.join()
    return list(dict.fromkeys(found))


def main(device, name):
    if device == "cpu":
        os.environ.update(forked.ENVIRONMENT)
    found = run(device, RACES[name].on_cpu if device == "cpu" else RACES[name])
    for problem in found:
        tell(f"error: {problem}")
    return 1 if found else 0


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.exit(main(*sys.argv[1:]))
