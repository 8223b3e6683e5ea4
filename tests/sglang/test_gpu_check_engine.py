"""`make gpu-check`'s comparison of tokens, on a CPU engine."""

import json

import pytest

from tests.gpu_check import engine
from tests.sglang.engines import around
from tests.sglang.forked import run_forked

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")


def serve_with_a_wrong_slot(*args):
    """One request's new token is stored in the padding slot, at every step."""
    from fusedpool.pools.free_queue import FreeQueue

    def misplacing(step, *args):
        slots, window_slots = step(*args)
        slots[0] = 0
        return slots, window_slots

    around(FreeQueue, "_step", misplacing)
    engine.serve(*args)


def test_the_window_model_gives_stocks_tokens_and_shows_a_wrong_slot(tmp_path):
    def seen(serve, side):
        run_forked(serve, "cpu", "window", tmp_path, side)
        return json.loads((tmp_path / f"{side}.seen").read_text())

    run_forked(engine.make_model, "window", tmp_path)
    stock, ours = seen(engine.serve, "stock"), seen(engine.serve, "ours")
    assert engine.problems("cpu", stock, ours) == [] and stock["batches"] == ours["batches"]
    (problem,) = engine.problems("cpu", stock, seen(serve_with_a_wrong_slot, "ours"))
    assert "answers differ from stock's" in problem
