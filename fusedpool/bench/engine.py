"""Allocator time, launches and syncs over a real `sglang.Engine` run, stock beside fusedpool.

Each engine is a process of its own, `python -m fusedpool.bench.engine`, since the plugin decides at start-up.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

PROMPT_TOKENS = 128
NEW_TOKENS = 192  # enough for a window eviction to fall due
NUM_REQUESTS = 16
_WARM_UP_TOKENS = 8


class EngineFailed(Exception):
    """Why there is nothing to compare."""


@dataclass(frozen=True, kw_only=True)
class EngineCost:
    """Of serving the workload once."""

    allocator_ms: float
    launches: int
    host_syncs: int
    steps: int
    retractions: int
    wall_s: float


def compare(model: str, server: Mapping[str, Any], backend: str) -> dict[str, EngineCost]:
    """The costs of "ours" and of "stock"."""
    ours = {"FUSEDPOOL_DISABLE": "0", "FUSEDPOOL_STRICT": "1", "FUSEDPOOL_BACKEND": backend}
    return {"ours": _run_engine(model, server, ours), "stock": _run_engine(model, server, {"FUSEDPOOL_DISABLE": "1"})}


def _run_engine(model: str, server: Mapping[str, Any], switches: Mapping[str, str]) -> EngineCost:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        done = subprocess.run(
            [sys.executable, "-m", __name__, json.dumps({"model_path": model, **server}), report],
            env={**os.environ, **switches},
            capture_output=True,
            text=True,
        )
        found = json.loads(report.read_text()) if report.exists() else {}
    if "wall_s" not in found:
        causes = [line for line in done.stderr.splitlines() if "Error: " in line or "SteppedAside: " in line]
        raise EngineFailed(f"the engine failed: {causes[0].strip() if causes else f'status {done.returncode}'}")
    if found.pop("active") != (switches["FUSEDPOOL_DISABLE"] == "0"):
        raise EngineFailed("SGLang did not load the plugin; `fusedpool doctor` says why")
    return EngineCost(**found)


def _serve(server: Mapping[str, Any], report: Path) -> None:
    """Serve the workload after a warm-up, once to time it and once to count. A cache flush ends each pass."""
    from sglang.srt.entrypoints.engine import Engine

    from fusedpool.bench.probe import run_probed_scheduler

    class ProbedEngine(Engine):  # type: ignore[misc]
        run_scheduler_process_func = staticmethod(partial(run_probed_scheduler, report))

    rng = random.Random(0)
    prompts = [[rng.randrange(3, 256) for _ in range(PROMPT_TOKENS)] for _ in range(NUM_REQUESTS)]
    engine = ProbedEngine(**{"skip_tokenizer_init": True, **server})

    def one_pass(new_tokens: int) -> dict[str, float]:
        began = time.perf_counter()
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        results = engine.generate(input_ids=prompts, sampling_params=sampling)
        wall_s = time.perf_counter() - began
        while not engine.flush_cache().success:
            time.sleep(0.1)
        return {"wall_s": wall_s, "retractions": sum(r["meta_info"].get("num_retractions", 0) for r in results)}

    _, timed, _ = map(one_pass, (_WARM_UP_TOKENS, NEW_TOKENS, NEW_TOKENS))
    engine.shutdown()
    report.write_text(json.dumps({**json.loads(report.read_text()), **timed}))


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), Path(sys.argv[2]))
