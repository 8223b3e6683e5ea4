import importlib.metadata
import json
from contextlib import nullcontext

import pytest

from fusedpool.bench.harness import Spread
from fusedpool.bench.operations.compare import Cost, Row
from fusedpool.bench.operations.plain import PlainAllocator
from fusedpool.bench.placement import WORK
from fusedpool.bench.scheduler import runs
from fusedpool.bench.scheduler.job import Load, Run, StepCounts
from fusedpool.cli._bench_operations import print_rows
from fusedpool.cli._server_flags import server_arguments
from fusedpool.sglang.startup import status as plugin_status


@pytest.fixture
def no_sglang(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)


def test_without_sglang_the_baseline_is_labelled_and_has_no_targets(run, no_sglang):
    status, out, err = run("bench --op evict --quick")
    assert status == 0
    assert out.startswith("fusedpool beside plain PyTorch (not SGLang)")
    assert "evict: 128 tokens from each of 256 requests" in out
    assert "stock" not in out and "Targets" not in out
    assert err == "warning: SGLang is not installed, so the baseline is plain PyTorch and no target applies\n"


def test_json_is_one_object_with_only_the_operations_asked_for(run, no_sglang):
    status, out, _ = run("bench --op translate --op free_window --op translate --quick --json")
    report = json.loads(out)
    assert (status, report["device"], report["backend"], report["sglang"]) == (0, "cpu", "cpu", None)
    free_window, translate = report["rows"]
    assert (free_window["operation"], translate["operation"], translate["against"]) == (
        "free_window",
        "translate",
        "plain",
    )
    assert (free_window["ours"]["host_syncs"], free_window["baseline"]["host_syncs"]) == (0, 1)
    assert translate["ours"]["host_us"].keys() == translate["gain"].keys() == {"median", "low", "high"}
    assert translate["ours"]["device_us"] is None


def printed(capsys, *rows, device_us=None):
    """`rows` have a setting, a gain, a target and a verdict."""

    def row(setting, gain, target, verdict):
        ours, stock = Cost(Spread.of([10]), device_us, 1, 0), Cost(Spread.of([10 * gain]), device_us, 7, 2)
        named = {"operation": "free", "work": "some slots", "setting": setting, "against": "sglang"}
        return Row(**named, ours=ours, baseline=stock, gain=Spread.of([gain]), target=target, verdict=verdict)

    print_rows([row(*each) for each in rows], "legend")
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_losses_and_misses_are_shown_as_plainly_as_wins(capsys):
    assert printed(capsys, ("won", 20, 15, "met"), ("short", 4.999, 5, "MISSED"), ("lost", 0.5, None, None)) == [
        "host us gain target launches syncs",
        "free: some slots",
        "won 200.0/10.0 20.00x (20.00-20.00) 15x met 7/1 2/0",
        "short 50.0/10.0 4.99x (4.99-4.99) 5x MISSED 7/1 2/0",
        "lost 5.0/10.0 0.50x (0.50-0.50) 7/1 2/0",
        "",
        "legend",
        "Targets met: 1 of 2. Missed: free (short). Unclear: none.",
        "Slower than the baseline: free (lost).",
    ]


def test_device_times_get_a_column_of_their_own(capsys):
    header, _, cells, *_ = printed(capsys, ("won", 2, None, None), device_us=Spread.of([3.5]))
    assert header.endswith("GPU us") and cells.endswith("3.5/3.5")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--op frees", "there is no operation 'frees'; choose from alloc, extend"),
        ("--device abacus", "'abacus' is not a device"),
        ("--device meta", "not on 'meta'"),
        ("--backend cuda", "back end 'cuda' cannot run on cpu"),
        ("--backend fastest", "'fastest' is not one of"),
        ("--scheduler", "--scheduler needs SGLang and the plugin: SGLang is not installed"),
        ("--scheduler --op free", "takes no --op"),
        (
            "--scheduler --set-up swa",
            "there is no set-up 'swa'; choose from window-page-1, dense-page-1, mamba-page-1, window",
        ),
        ("--scheduler --set-up dense --model m", "does not go with --model"),
        ("--scheduler --running 0", "--running"),
        ("--scheduler --running 2 --server-flags=--max-running-requests=4", "give the running requests once"),
        ("--scheduler --limit 5", "--limit needs --trace"),
        ("--scheduler --trace absent.csv", "absent.csv"),
        ("--scheduler --server-flags page_size=4", "such as --page-size 16, not 'page_size=4'"),
        ("--scheduler --server-flags=--dp=2", "cannot run dp_size=2"),
        ("--scheduler --server-flags=--speculative-algorithm=NGRAM", "use EAGLE or"),
        ("--scheduler --server-flags=--enable-hierarchical-cache", "omit it, or add --device cuda"),
        ("--seed 0", "--seed needs --scheduler"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, no_sglang, words, cause):
    status, out, err = run(f"bench {words}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_unequal_work_prints_no_times_and_exits_1(run, no_sglang, monkeypatch):
    monkeypatch.setattr(PlainAllocator, "evict", lambda self, ranges: lambda: None)
    status, out, err = run("bench --op evict --quick")
    assert (status, out) == (1, "")
    assert "evict, page 1 window: fusedpool and the baseline disagree on the free tokens" in err


def test_server_flags_are_read_as_sglang_spells_them():
    flags = "--tp 2 --page-size=16 --enable-metrics --model 7 --cuda-graph-bs 1 2"
    flags += """ --json-model-override-args '{"a": 1}'"""
    assert server_arguments(flags) == {
        "tp_size": 2,
        "page_size": 16,
        "enable_metrics": True,
        "model_path": "7",
        "cuda_graph_bs": [1, 2],
        "json_model_override_args": '{"a": 1}',
    }


def test_the_scheduler_report_shows_losses_and_judges_only_full_batches(run, monkeypatch):
    def side(memory_us, *work):
        counts = StepCounts(
            10, {name: 10 * n for name, n in zip(WORK, work, strict=True)}, dict(zip(WORK, work, strict=True))
        )
        times = {"step_ns": (100 + memory_us) * 10_000, "memory_ns": memory_us * 10_000}
        queued = {"queued_decodes": 4, "queued_running": 2000 // memory_us, "queued_occupancy": 76 / memory_us}
        load = Load(passes=10, prefilled_tokens=740, decoded=10, waited=3, worst_wait=5, latency=memory_us, **queued)
        return Run(load=load, counts={"decode": counts}, outputs=[10], **times)

    sides = {"stock": side(40, 9, 0, 1, 1), "ours": side(20, 8, 1, 1, 1)}
    monkeypatch.setattr(plugin_status, "sglang_version", lambda: plugin_status.TESTED_VERSIONS[0])
    monkeypatch.setattr(runs, "open_runner", lambda *_: nullcontext(lambda job: sides))
    status, out, _ = run("bench --scheduler --set-up window --running 8 --running 256")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "window 8 140/120 1.16x (1.16-1.16) 40/20 2.00x (2.00-2.00)" in lines
    assert "window 256 140/120 1.16x (1.16-1.16) 40/20 2.00x (2.00-2.00) 4x MISSED" in lines
    assert "window 256 12/25 48%/95% 13/13 10/10 1.16x (1.16-1.16)" in lines
    assert "window 256 3.0/3.0 5/5 40/20 0/0" in lines
    assert "decode 10/10 9.0/8.0 (9/8) 0.0/1.0 (0/1) 1.0/1.0 (1/1) 1.0/1.0 (1/1) uploads" in lines
