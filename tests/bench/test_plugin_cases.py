import pytest

from fusedpool.bench.counting import count
from fusedpool.bench.plugin_cases import PLUGIN_CASES
from fusedpool.bench.runner import run_cases
from fusedpool.cli import main
from fusedpool.profiles.timing import Effort

# The most that a call through the adapters may launch, where that is not 1.
LAUNCHES = {
    "available_size": 0,
    "free": 2,  # the copy of the caller's slots, too
    "mamba_release": 2,  # joining the slots, too
    "alloc_decode": 4,  # At page size 1, SGLang writes the table itself.
    "alloc_extend": 36,  # Without Triton, it does that request by request.
}


@pytest.mark.sglang
@pytest.mark.parametrize("case", PLUGIN_CASES, ids=lambda case: f"{case.operation}-{case.setting}")
def test_the_adapters_do_stocks_work_in_a_fixed_number_of_launches(case, stock_rig):
    (row,) = run_cases([case], stock_rig, Effort(seconds=0, turns=1), lambda done: None)
    call = case.operation.removeprefix("sglang.")
    most = 0 if case.work.endswith("none due") else LAUNCHES.get(call, 1)
    assert bool(most) <= row.ours.launches <= most
    if "free" in call or case.target:
        assert row.ours.launches < row.baseline.launches
    assert row.ours.host_syncs == (call == "free" and case.shape.page_size > 1) <= row.baseline.host_syncs


@pytest.mark.sglang
def test_the_adapted_side_evicts_through_the_plugins_own_loop(stock_rig, monkeypatch):
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    monkeypatch.delattr(ScheduleBatch, "_evict_swa")
    assert count(PLUGIN_CASES[1].build(stock_rig)[0], stock_rig.device).launches == 1


@pytest.mark.sglang
def test_the_adapted_side_leaves_sglangs_classes_as_they_were(stock_rig):
    from fusedpool.bench.adapted import ScheduledAllocator

    case = PLUGIN_CASES[1]
    stock = ScheduledAllocator(case.shape, stock_rig.device, None)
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
