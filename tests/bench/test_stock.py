import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from fusedpool.bench.harness import Harness
from fusedpool.bench.operations.cases import CASES, WINDOW_64
from fusedpool.bench.operations.compare import compare
from fusedpool.bench.operations.rig import why_no_stock
from fusedpool.bench.operations.workloads import evict, release, start
from fusedpool.cli import main


def test_another_version_of_sglang_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.0.1")
    assert "SGLang 2.0.1 is untested" in why_no_stock()


def test_an_sglang_that_does_not_import_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0.1+cpu")
    monkeypatch.delitem(sys.modules, "fusedpool.bench.operations.stock", raising=False)
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache", None)
    assert "does not import: ModuleNotFoundError" in why_no_stock()


@pytest.mark.sglang
def test_with_sglang_the_baseline_is_stock_and_targets_are_judged(stock_rig, capsys):
    assert main(["bench", "--op", "decode", "--quick"]) == 0
    out, err = capsys.readouterr()
    assert err == "" and out.startswith("fusedpool beside stock SGLang 1.0.1")
    assert "Targets met: 0 of 3. Missed: none. Unclear: decode (page 1)" in out  # One run has no spread.


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("workload", "method", "segments"), [(evict, "free_swa_segment", 256), (release, "free_segment", 32)]
)
def test_stock_frees_one_segment_per_request_inside_a_free_group(workload, method, segments, stock_rig, monkeypatch):
    side = stock_rig.open_baseline(WINDOW_64, stock_rig.device)
    stock, grouped = side.stock, []
    real = getattr(stock, method)

    def spy(*args, **kwargs):
        grouped.append(stock.free_group is not None)
        real(*args, **kwargs)

    monkeypatch.setattr(stock, method, spy)
    start(workload, side).prepare()()
    assert grouped == [True] * segments


@pytest.mark.sglang
def test_stock_is_charged_for_its_unique_and_masks_but_not_for_reading_host_lengths(stock_rig):
    def syncs(operation):
        (case,) = (case for case in CASES if (case.operation, case.setting) == (operation, WINDOW_64.label))
        return compare(case, stock_rig, Harness(repeats=1)).baseline.host_syncs

    assert syncs("free") == 3  # a unique on each side, and the mask that drops unmapped slots
    assert syncs("decode") == 0


# SGLang reads its platform and Triton its mode at import, so this needs a process of its own.
GPU_PATHS = """
import json, torch
from fusedpool.bench.counting import WorkCounter
from fusedpool.bench.operations.allocator import Ranges, Shape
from fusedpool.bench.operations.ours import OurAllocator
from fusedpool.bench.operations.stock import StockAllocator, serving_on

cpu, shape = torch.device("cpu"), Shape(4, windowed=True, num_tokens=256)
ours, stock = OurAllocator(shape, cpu, "auto"), StockAllocator(shape, cpu, triton=True)
report, counter = [], WorkCounter(on_cpu=True)
with serving_on(torch.device("cuda")), counter.watch_triton():
    for verb, ranges in [
        ("extend", Ranges([3, 1], [0, 0], [6, 3])),
        ("extend", Ranges([3, 1], [6, 3], [8, 9])),
        ("decode", Ranges([3, 1], [8, 9], [9, 10])),
    ]:
        slots = getattr(stock, verb)(ranges)()
        same = torch.equal(slots, getattr(ours, verb)(ranges)()) and torch.equal(stock.table, ours.table)
        report.append([same, counter.take().total()])
print(json.dumps(report))
"""


@pytest.mark.sglang
def test_stock_takes_its_triton_paths_where_it_has_them_and_their_launches_count():
    pytest.importorskip("sgl_cpu_shim", reason="SGLang's Triton paths run on CPU only under the test shim")
    env = {**os.environ, "SGLANG_USE_CPU_ENGINE": "1", "SHIM_TRITON": "1", "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", GPU_PATHS], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    # An extend is a kernel for each side and the table write; a decode is the one fused kernel.
    assert json.loads(done.stdout) == [[True, 3], [True, 3], [True, 1]]
