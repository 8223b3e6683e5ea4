import json

import pytest

from fusedpool.bench.counting import count
from fusedpool.bench.plugin_cases import PLUGIN_CASES
from fusedpool.bench.runner import run_cases
from fusedpool.bench.timing import Effort
from fusedpool.cli import main
from tests.sglang.run_engine import ENVIRONMENT, SERVER, model_path


@pytest.mark.sglang
@pytest.mark.parametrize("case", PLUGIN_CASES, ids=lambda case: f"{case.operation}-{case.setting}")
def test_the_adapters_do_stocks_work_with_no_more_syncs(case, stock_rig):
    (row,) = run_cases([case], stock_rig, Effort(seconds=0, turns=1), lambda done: None)
    assert row.ours.host_syncs <= row.baseline.host_syncs
    if case.operation.endswith(("maybe_evict_swa", "free_kv_row", "free_token_rows", "mamba_release")):
        assert row.ours.launches <= min(2, row.baseline.launches)
        assert bool(row.ours.launches) == bool(row.baseline.launches)


@pytest.mark.sglang
def test_the_adapted_side_leaves_sglangs_classes_as_they_were(stock_rig):
    from fusedpool.bench.adapted import SchedulerSide

    case = PLUGIN_CASES[1]
    stock = SchedulerSide(case.shape, stock_rig.device, None)
    classes = [type(part) for part in (stock._stock, stock._batch, stock._requests, *stock._members)]
    before = [dict(vars(kind)) for kind in classes]
    assert count(case.build(stock_rig)[0], stock_rig.device).launches == 1
    assert [dict(vars(kind)) for kind in classes] == before
    assert all(kind.__module__.startswith("sglang.") for kind in classes)


@pytest.mark.sglang
def test_with_sglang_the_baseline_is_stock_and_targets_are_judged(capsys):
    pytest.importorskip("sglang", reason="SGLang is not installed")
    assert main(["bench", "--op", "decode", "--quick"]) == 0
    out, err = capsys.readouterr()
    assert err == "" and out.startswith("fusedpool beside stock SGLang 1.0.1")
    assert " of 3. Missed: " in out


@pytest.mark.sglang
def test_over_an_engine_run_the_plugin_launches_less_and_never_waits(capsys, monkeypatch):
    pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, "0" if "CHECK" in name else value)
    server = {**SERVER, "page_size": 16, "max_total_tokens": 8192, "max_running_requests": 16}
    settings = [f"--engine-arg={name}={value}" for name, value in server.items()]
    assert main(["bench", "--json", "--engine", model_path("swa"), *settings]) == 0
    report = json.loads(capsys.readouterr().out)
    ours, stock = report["ours"], report["stock"]
    assert ours["steps"] <= ours["launches"] <= 2 * ours["steps"] < stock["launches"]
    assert ours["host_syncs"] == 0
