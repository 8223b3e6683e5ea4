import importlib.metadata
import json

import pytest

from fusedpool.bench.plain import PlainAllocator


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
    status, out, _ = run("bench --op translate --op fill_slots --op translate --quick --json")
    report = json.loads(out)
    assert (status, report["device"], report["backend"], report["sglang"]) == (0, "cpu", "cpu", None)
    assert [(row["operation"], row["against"]) for row in report["rows"]] == [
        ("translate", "plain"),
        ("fill_slots", "loop"),
    ]
    fill = report["rows"][1]
    assert (fill["ours"]["launches"], fill["baseline"]["launches"], fill["baseline"]["host_syncs"]) == (1, 64, 0)
    assert fill["ours"]["host_us"].keys() == {"median", "p25", "p75", "samples"}
    assert fill["ours"]["device_us"] is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--op frees", "there is no operation 'frees'; choose from alloc, extend"),
        ("--device abacus", "'abacus' is not a device"),
        ("--device meta", "not on 'meta'"),
        ("--backend cuda", "back end 'cuda' cannot run on cpu"),
        ("--backend fastest", "'fastest' is not one of"),
        ("--op sglang", "but SGLang is not installed"),
        ("--engine model", "--engine needs SGLang and the plugin: SGLang is not installed"),
        ("--engine model --engine-arg page_size", "takes NAME=VALUE"),
        ("--engine model --op free", "neither --op nor --quick"),
        ("--engine-arg page_size=4", "needs --engine"),
        ("--overheads --quick --engine model", "give one of them"),
        ("--overheads --quick --engine-arg page_size=4", "needs --engine"),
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
