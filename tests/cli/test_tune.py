import json

import pytest

from fusedpool import PagePool
from fusedpool.tuning.files import read_table
from fusedpool.tuning.settings import Setting
from tests.rig import tools
from tests.rig.tables import SHORT, host_widths, plant, rig_clock, tables, watch_launches  # noqa: F401

TUNE = "tune --device cpu"


@pytest.fixture
def table_path(tables):  # noqa: F811
    return tables.path()


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,ContextTokens,GeneratedTokens\n" + "2024-01-01 00:00:00,250,3\n" * 8)
    return path


def test_a_quick_run_on_the_real_clock_writes_the_table_of_the_next_pool(run, table_path):
    status, out, err = run(f"{TUNE} --quick --op evict --op alloc --json")
    result = json.loads(out)
    assert (status, err, result["table"]) == (0, "", str(table_path))
    assert set(result["operations"]) == set(read_table(table_path).operations) == {"evict", "alloc"}
    assert [size["size"] for size in result["operations"]["evict"]["sizes"]] == [64, 1024, 16_384]
    assert PagePool(4).stats().tuning == str(table_path)


@pytest.mark.usefixtures("host_widths")
def test_the_next_pool_launches_the_winner_at_the_sizes_where_it_won(run, monkeypatch, table_path):
    rig_clock(monkeypatch, lambda setting, size: 5 if (setting, size) == (SHORT, 1024) else 10)
    status, out, _ = run(f"{TUNE} --quick --op free")
    assert status == 0 and "2.00x" in out and str(table_path) in out
    launched, pool = watch_launches(monkeypatch), PagePool(8192, 1)
    for size in (256, 257, 4096, 4097):
        pool.free(pool.alloc(size))
    assert [setting.block for operation, setting in launched if operation == "free"] == [256, 64, 64, 256]
    shown = [" ".join(line.split()) for line in run(f"{TUNE} --show").out.splitlines()]
    assert "free 4,096 cpu user 2.00x" in shown and "evict any cpu default -" in shown


@pytest.mark.usefixtures("host_widths")
def test_the_summary_gives_what_changed_since_the_last_run_the_gain_and_the_file(run, monkeypatch, table_path):
    def closing_lines():
        *lines, saved = run(f"{TUNE} --quick --op free --op alloc").out.split("\n\n")[-1].splitlines()
        assert saved.startswith(f"Saved to {table_path} after")
        return [" ".join(line.split()) for line in lines]

    rig_clock(monkeypatch, lambda setting, size: 1.25 if (setting, size) == (SHORT, 1024) else 10)
    gain = (
        "Gain per call over the defaults: 2.00x (geometric mean of 6 timed), and at most 8.00x (alloc at size 1,024)."
    )
    changes = [f"{operation} sizes 257 to 4,096 cpu -> cpu 8.00x" for operation in ("alloc", "free")]
    assert closing_lines() == ["Changed 2 of 2 operations:", *changes, gain]
    assert closing_lines() == ["Changed none of 2 operations.", gain]

    rig_clock(monkeypatch, lambda setting, size: 10)
    summary = json.loads(run(f"{TUNE} --quick --op free --json").out)["summary"]
    (change,) = summary["changes"]
    assert (change["min_work"], change["max_work"]) == (257, 4096)
    assert (change["was"]["block"], change["now"]["block"]) == (64, 256)
    assert (change["speedup"], summary["mean_speedup"]) == (None, 1)
    no_gain = "No gain: nothing was clearly faster than a working default."
    assert closing_lines() == ["Changed 1 of 2 operations:", "alloc sizes 257 to 4,096 cpu -> cpu -", no_gain]


@pytest.mark.usefixtures("host_widths")
def test_a_wrong_candidate_is_reported_and_a_wrong_default_is_status_1(run, monkeypatch):
    rig_clock(monkeypatch, lambda setting, size: 10)
    plant(monkeypatch, "evict", SHORT, lambda kernel: lambda blocks, args: None)
    status, _, err = run(f"{TUNE} --quick --op evict")
    assert status == 0
    assert err == "warning: dropped evict with cpu: it differs from the reference at size 64\n"
    plant(monkeypatch, "held", Setting("cpu"), lambda kernel: lambda blocks, args: None)
    status, _, err = run(f"{TUNE} --quick --op held")
    assert status == 1 and "the default kernels of held fail" in err


def test_a_kernel_that_trials_need_failing_is_one_line(run, monkeypatch):
    plant(monkeypatch, "extend", Setting("cpu"), lambda kernel: 1 / 0)
    assert run(f"{TUNE} --op free") == (
        1,
        "",
        "error: tuning stopped at free: division by zero; run `fusedpool doctor`\n",
    )


def test_a_trace_gives_the_sizes_and_other_operations_keep_their_settings(run, monkeypatch, trace, table_path):
    rig_clock(monkeypatch, lambda setting, size: 10)
    run(f"{TUNE} --op held")
    operations = json.loads(run(f"{TUNE} --json --trace", trace).out)["operations"]
    sizes = {name: [size["size"] for size in entry["sizes"]] for name, entry in operations.items()}
    assert (max(sizes["extend"]), sizes["append"], sizes["decode"]) == (2048, sizes["extend"], [8])
    assert set(read_table(table_path).operations) == {*sizes, "held"} > set(sizes)


def test_a_named_operation_that_the_trace_never_calls_is_not_passed_over_in_silence(run, trace, table_path):
    status, _, err = run(f"{TUNE} --quick --op remap --trace", trace)
    assert status == 2 and "gives no sizes for remap; it does for alloc, extend" in err
    status, _, err = run(f"{TUNE} --quick --op remap --op decode --trace", trace)
    assert (status, set(read_table(table_path).operations)) == (0, {"decode"})
    assert err.startswith("warning: this trace gives no sizes for remap;")


def test_a_trace_that_calls_no_kernel_says_so(run, trace):
    trace.write_text(trace.read_text().replace("250,3", "0,0"))
    status, _, err = run(f"{TUNE} --trace", trace)
    assert (status, err) == (2, "error: no request of this trace takes a slot, so it gives no sizes\n")


@pytest.mark.parametrize(("unit", "largest_batch"), [("s", 1), ("us", 8)])
def test_the_time_unit_decides_which_requests_of_a_trace_run_together(run, trace, unit, largest_batch):
    trace.write_text("timestamp,ContextTokens,GeneratedTokens\n" + "".join(f"{n},250,3\n" for n in range(8)))
    status, out, err = run(f"{TUNE} --quick --json --op decode --time-unit {unit} --trace", trace)
    assert (status, err, json.loads(out)["operations"]["decode"]["sizes"][-1]["size"]) == (0, "", largest_batch)


@pytest.mark.parametrize(("old", "new", "cause"), [("{", "", "is corrupt"), ('ice": "', 'ice": "0', "is stale")])
def test_a_table_that_loses_its_other_entries_is_named(run, table_path, old, new, cause):
    run(f"{TUNE} --quick --op donate")
    table_path.write_text(table_path.read_text().replace(old, new))
    status, _, err = run(f"{TUNE} --quick --op held")
    assert (status, set(read_table(table_path).operations), err.count("\n")) == (0, {"held"}, 1)
    assert err.startswith(f"warning: tuned table {table_path} {cause}")


def test_tuning_one_operation_after_an_upgrade_keeps_the_others(run, table_path):
    run(f"{TUNE} --quick --op donate")
    table_path.write_text(table_path.read_text().replace('_hash": "', '_hash": "0'))
    assert "is in use" in run(f"{TUNE} --show").out
    assert run(f"{TUNE} --quick --op held").status == 0
    assert set(read_table(table_path).operations) == {"donate", "held"} and "stale" not in run(f"{TUNE} --show").out


def test_show_says_why_a_table_is_not_used(run, table_path):
    table_path.write_text("nonsense")
    result = json.loads(run(f"{TUNE} --show --json").out)
    assert result["tuning"] == "default"
    assert [table["status"][:14] for table in result["tables"]] == ["is corrupt: it", "does not exist"]


def test_a_folders_name_is_printed_as_one_line_whatever_it_holds(run, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", str(tmp_path / "a\nb\udcff"))
    for words in (f"{TUNE} --quick --op held", f"{TUNE} --show", "doctor --device cpu"):
        assert r"a\nb\udcff" in run(words).out


def test_a_newer_table_is_never_written_over(run, table_path):
    table_path.write_text('{"format": 2}')
    status, _, err = run(f"{TUNE} --op held")
    assert (status, table_path.read_text()) == (2, '{"format": 2}') and "has format 2" in err


def test_a_folder_that_cannot_be_written_is_refused_before_tuning(run, monkeypatch, trace):
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", str(trace))
    monkeypatch.setattr("fusedpool.autotune.search.tune_operation", None)
    status, _, err = run(TUNE)
    assert status == 2 and f"{trace}: it is not a folder" in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--op evikt", "no operation 'evikt'"),
        ("--device tpu", "'tpu' is not a device"),
        ("--trace absent.csv", "absent.csv"),
        ("--show --compile-only", "not both"),
        ("--show --quick", "tunes nothing"),
        ("--time-unit ms", "goes with --trace"),
        ("--target sm_90", "goes with --compile-only"),
        ("--compile-only", "needs a target"),
        ("--compile-only --target H100", "like sm_90"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, table_path, words, cause):
    status, out, err = run(f"{TUNE} {words}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not table_path.exists()


@pytest.mark.slow
def test_compile_only_lists_each_candidate_and_says_which_compiler_is_missing(run, monkeypatch):
    tools.package("triton")
    monkeypatch.setattr("fusedpool.autotune.resources._hiprtc_path", lambda: None)
    status, out, err = run("tune --compile-only --target GFX942:xnack- --op translate --json")
    result = json.loads(out)
    assert (status, result["target"], result["warp_size"]) == (0, "gfx942", 64) and "set ROCM_PATH" in err
    listed = [(kernel["block"], kernel["waves_per_eu"], kernel["spill_bytes"]) for kernel in result["kernels"]]
    assert listed == [(256, 0, 0), (64, 0, 0), (512, 0, 0), (1024, 0, 0), (256, 2, 0)]
    assert result["kernels"][2]["registers"] > result["kernels"][0]["registers"] > 0


@pytest.mark.slow
def test_a_target_that_the_compiler_does_not_know_is_status_1(run, monkeypatch):
    tools.package("cupy")
    monkeypatch.setattr("fusedpool.autotune.resources.Target.variants", ("cuda",))
    status, out, err = run("tune --compile-only --target sm_11 --op translate")
    assert (status, out.count("failed"), err.count("\n")) == (1, 3, 1) and "architecture" in err
