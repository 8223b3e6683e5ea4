import json
import re
from pathlib import Path

import pytest
import torch

from fusedpool import PagePool, WindowPool
from fusedpool.replay.memory import Memory

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
BURST = "replay --burst 256x4096x3072 --model swa --window 128 --page-size 256 --full-tokens 2000128"
SLICE = 500
SMALL = "replay --burst 4x32x12 --page-size 4"


@pytest.fixture
def report(run):
    def report(words, *arguments, status=0):
        result = run(words, *arguments, "--json")
        assert result.status == status, result.err
        return json.loads(result.out)

    return report


@pytest.mark.parametrize(
    ("options", "retracts"),
    [
        ("--window-tokens 102400", False),
        ("--window-tokens 102400 --no-decode-reserve", True),
        ("--window-tokens 230400 --no-decode-reserve", False),
    ],
)
def test_the_burst_is_retracted_only_in_a_tight_window_pool_without_the_reserve(report, options, retracts):
    result = report(f"{BURST} {options}")
    assert (result["retractions"] > 0) == retracts
    assert (result["completed"], result["input_tokens"], result["output_tokens"]) == (256, 256 * 4096, 256 * 3072)


@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("azure_code_2023.csv", (8_819, 18_059_974, 245_896)),
        ("mooncake_conversation.jsonl", (12_031, 144_793_823, 4_122_048)),
    ],
)
@pytest.mark.slow
def test_a_public_trace_replays_whole_and_clean(report, name, totals):
    if not (TRACES / name).exists():
        pytest.skip(f"../shared/traces/{name} is absent; the public traces are not part of the repository")
    result = report("replay --model swa --verify", TRACES / name)
    assert (result["completed"], result["input_tokens"], result["output_tokens"]) == totals
    assert (result["rejected"], result["leaked"], result["marker_mismatches"]) == (0, 0, 0)


@pytest.mark.parametrize("policy", ["lazy", "eager"])
@pytest.mark.parametrize("layout", ["", "--unified"])
@pytest.mark.parametrize("model", ["mamba", "mamba-swa"])
@pytest.mark.slow
def test_a_slice_of_mooncake_replays_clean_through_the_cache_and_the_host(report, tmp_path, model, layout, policy):
    source = TRACES / "mooncake_conversation.jsonl"
    if not source.exists():
        pytest.skip(f"../shared/traces/{source.name} is absent; the public traces are not part of the repository")
    lines = source.read_text().splitlines()[:SLICE]
    (tmp_path / "slice.jsonl").write_text("\n".join(lines))
    options = f"--model {model} {layout} --policy {policy} --full-tokens 1048576 --state-slots 160"
    result = report(f"replay {options} --host-tokens 20000000 --verify", tmp_path / "slice.jsonl")
    assert result["input_tokens"] == sum(json.loads(line)["input_length"] for line in lines)
    assert (result["completed"], result["leaked"], result["marker_mismatches"]) == (SLICE, 0, 0)
    assert result["cache_hit_rate"] > 0 and result["load_backs"] > 0


@pytest.mark.parametrize(("layout", "pools"), [("", {"full", "window", "state"}), ("--unified", {"unified"})])
def test_a_mamba_replay_shows_each_pool_in_the_json_the_table_and_the_plot(run, report, tmp_path, layout, pools):
    words = f"{SMALL} --model mamba-swa --policy eager --turns 2 {layout}"
    result = report(words)
    assert (set(result["peak_usage"]), result["policy"], result["turns"]) == (pools, "eager", 2)
    status, out, _ = run(words, "--plot", tmp_path / "plot.svg")
    assert status == 0 and pools <= {line.split()[0] for line in out.splitlines() if "from the trace" in line}
    assert all(f"{pool}: " in (tmp_path / "plot.svg").read_text() for pool in pools)


def test_fit_reports_the_replay_at_its_sizes_and_the_flags(run, report):
    result = report(f"{SMALL} --fit --max-wait 9")
    flags = "--page-size 4 --chunked-prefill-size 8192 --max-running-requests 1 --max-total-tokens 56"
    assert (result["pool_tokens"], result["fit"]["sglang_flags"]) == ({"full": 56}, flags)
    assert f"SGLang: {flags}\n" in run(f"{SMALL} --fit --max-wait 9").out


def test_a_replay_and_its_flags_agree_on_whether_prefixes_are_cached(report, tmp_path):
    rows = [{"timestamp": at, "input_length": 1030, "output_length": 2, "hash_ids": [1, 2, 3]} for at in (0, 5000)]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    for option, is_on in [("", True), ("--no-prefix-cache", False)]:
        result = report(f"replay --fit {option}", tmp_path / "log")
        assert (result["prefix_cache"], result["cache_hit_rate"] > 0.4) == (is_on, is_on)
        assert ("--disable-radix-cache" not in result["fit"]["sglang_flags"]) == is_on


def test_a_sessions_whole_prompts_are_replayed_unless_its_rows_are_said_to_be_whole(report, tmp_path):
    first = {"session_id": 1, "timestamp": 0, "input_length": 700, "output_length": 9, "hash_ids": [1, 2]}
    second = {"session_id": 1, "delay": 4000, "input_length": 100, "output_length": 2, "hash_ids": [3]}
    (tmp_path / "log").write_text("\n".join(map(json.dumps, [first, second])))
    new, whole = (report(f"replay {option}", tmp_path / "log") for option in ("", "--turn-prompts whole"))
    assert (new["input_tokens"], whole["input_tokens"]) == (700 + 809, 700 + 100)
    assert new["cache_hit_rate"] == 704 / 1509 and 4.25 < new["modelled_seconds"] < 4.35


@pytest.mark.filterwarnings("ignore:.*--block-tokens is 8")
def test_the_options_override_what_the_log_shows(report, tmp_path):
    """Prompts 2,000 apart share the first of 33 blocks."""
    ids = [[0, *range(100 * row + 1, 100 * row + 33)] for row in range(3)]
    rows = [
        {"timestamp": 2000 * row, "input_length": 520, "output_length": 2, "hash_ids": ids[row]} for row in range(3)
    ]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    result = report("replay --limit 2 --time-unit s --block-tokens 8 --page-size 1", tmp_path / "log")
    assert (int(result["modelled_seconds"]), result["cache_hit_rate"]) == (2000, 8 / 1040)


def test_the_manual_describes_every_option_and_json_key(run, report):
    manual = "".join(
        (Path(__file__).parents[2] / f"docs/{page}.md").read_text() for page in ("replay", "planning", "logs")
    )
    options = set(re.findall(r"--[a-z-]+", run("replay --help").out)) - {"--help"}
    assert {name for name in {*options, *report(SMALL)} if not re.search(rf"[` ]{name}[` ]", manual)} == set()


def test_a_planted_double_booking_fails_verify_though_the_pool_balances(report, monkeypatch):
    extend, release, own = PagePool.extend, PagePool.stage_release, []

    def double_book(pool, table, *arguments):
        slots = extend(pool, table, *arguments)
        own.append((table, table[1, :4].clone()))
        table[1, :4] = slots[32:36] = slots[:4]
        return slots

    def hand_back_the_right_page(pool, *span):
        table, slots = own[-1]
        table[1, :4] = slots
        release(pool, *span)

    monkeypatch.setattr(PagePool, "extend", double_book)
    monkeypatch.setattr(PagePool, "stage_release", hand_back_the_right_page)
    assert report(SMALL)["leaked"] == 0  # only the markers can see it
    result = report(f"{SMALL} --verify", status=1)
    assert (result["marker_mismatches"], result["leaked"]) == (4, 0)


@pytest.mark.parametrize("window", [4, 1000], ids=["seen at eviction", "seen at release"])
def test_a_window_page_with_two_owners_fails_verify(report, monkeypatch, window):
    translate = WindowPool.translate

    def alias(pool, slots):
        peers = translate(pool, slots)
        return torch.where(peers // 4 == 2, peers - 4, peers)

    monkeypatch.setattr(WindowPool, "translate", alias)
    result = report(f"{SMALL} --model swa --window-tokens 400 --window {window} --verify", status=1)
    assert result["marker_mismatches"] == 4


def test_a_leak_is_counted_in_pages_and_exits_1(report, monkeypatch):
    release = PagePool.stage_release
    monkeypatch.setattr(PagePool, "stage_release", lambda pool, row, start, *rest: release(pool, row, start + 4, *rest))
    assert report(SMALL, status=1)["leaked"] == 4


def test_a_leak_that_starves_the_queue_stops_the_replay(report, monkeypatch):
    monkeypatch.setattr(PagePool, "stage_release", lambda *arguments: None)
    result = report(f"{SMALL} --full-tokens 44", status=1)
    assert (result["completed"], result["leaked"]) == (1, 11)
    assert "stopped at step 12" in result["faults"][0]


def test_a_pool_fault_is_reported_and_exits_1(run, monkeypatch):
    def release_twice(memory, batch, **_):
        for _ in range(2):
            memory.pool.release(memory.table, batch.rows, batch.starts, batch.lens)

    monkeypatch.setattr(Memory, "release", release_twice)
    status, _, err = run(SMALL)
    assert (status, err.count("\n")) == (1, 1)
    assert "as after a release" in err


def test_the_cpu_and_reference_back_ends_give_the_same_replay(report):
    words = f"{SMALL} --model swa --window 6 --window-tokens 64 --no-decode-reserve --draft-tokens 2 --verify --backend"
    cpu, reference = (report(words, backend) for backend in ("cpu", "reference"))
    assert {key for key in cpu if cpu[key] != reference[key]} - {"wall_seconds"} == {"backend"}


def test_the_table_gives_chosen_sizes_and_the_clock(run):
    status, out, err = run(f"{SMALL} --model swa --window-tokens 400 --step-ms 7")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert {"full 1,032 from the trace 17.1%", "window 400 given 44.0%", "completed 4 of 4"} <= set(lines)
    assert "clock: 7 ms a step + 10 us a token" in lines


def test_the_table_says_what_requests_were_taken_to_ask_for(run):
    assert "max_new_tokens: just the output, with ignore_eos" in run(SMALL).out
    assert "max_new_tokens: 2,000\n" in run(f"{SMALL} --max-new-tokens 2000").out


def test_the_table_counts_the_requests_with_and_without_a_limit_in_the_log(run, tmp_path):
    (tmp_path / "log").write_text("timestamp_s,input_len,output_len,max_tokens\n0,9,3,50\n1,9,3,-1\n2,9,3,\n")
    logged = "max_new_tokens: from the log for 1 of the requests; "
    assert f"{logged}no limit (the worst case; see --max-new-tokens) for 2 of" in run("replay", tmp_path / "log").out
    assert f"{logged}700 for 2 of" in run("replay --max-new-tokens 700", tmp_path / "log").out


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--full-tokens 40", "4 of 4 requests can never fit; the first: a request of 32 prompt and 12 output tokens"),
        ("--full-tokens 50", "--full-tokens 50 is not whole pages of 4 tokens; using 48"),
        ("--window-tokens 64", "--window and --window-tokens do nothing for --model dense"),
        ("--policy eager", "--state-slots, --state-tokens and --policy do nothing for --model dense"),
        ("--model mamba --host-tokens 9", "burst 4x32x12 has no hash_ids"),
    ],
)
def test_a_warning_is_one_line_and_stays_out_of_the_json(run, options, warning):
    status, out, err = run(f"{SMALL} {options} --json")
    assert (status, json.loads(out)["requests"], err.count("\n")) == (0, 4, 1)
    assert err.startswith(f"warning: {warning}")


def test_a_file_name_is_text_in_the_table_and_the_plot(run, tmp_path):
    trace = tmp_path / "[bold]$^$:smile:.csv"
    trace.write_text("timestamp,input_length,output_length\n0,5,5\n")
    status, out, _ = run("replay", trace, "--plot", tmp_path / "plot.png")
    assert status == 0 and str(trace) in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("option", "drawn"), [("", ["fusedpool"]), ("--no-decode-reserve", ["stock", "fusedpool"])])
def test_a_plot_without_the_reserve_has_the_replay_with_it_alongside(run, tmp_path, option, drawn):
    assert run(f"{SMALL} --model swa {option} --plot", tmp_path / "plot.svg").status == 0
    assert re.findall(r"(\w+) admission", (tmp_path / "plot.svg").read_text()) == drawn


def test_a_replay_with_no_step_still_plots(run, tmp_path):
    assert run(f"{SMALL} --full-tokens 4 --plot", tmp_path / "plot.svg").status == 0
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("replay", "either a trace file or --burst"),
        (f"{SMALL} trace.csv", "not both"),
        ("replay absent.csv", "cannot read absent.csv"),
        ("replay .", "cannot read ."),
        (f"{SMALL} --page-size 0", "--page-size"),
        (f"{SMALL} --full-tokens -5", "--full-tokens -5"),
        (f"{SMALL} --step-ms nan", "--step-ms"),
        (f"{SMALL} --output-ratio 0", "--output-ratio"),
        (f"{SMALL} --device gpu", "--device: "),
        (f"{SMALL} --device cuda:99", "--device: "),
        (f"{SMALL} --unified", "--unified needs state slots"),
        (f"{SMALL} --model mamba --state-slots 0", "--state-slots"),
        (f"{SMALL} --model mamba --unified --full-tokens -5", "--full-tokens -5"),
        (f"{SMALL} --model mamba --policy idle", "--policy"),
        (f"{SMALL} --turns 0", "--turns"),
        (f"{SMALL} --max-wait 1", "add --fit"),
        (f"{SMALL} --ignore-eos --max-new-tokens 9", "give one"),
        (f"{SMALL} --fit --max-wait nan", "--max-wait"),
        (f"{SMALL} --fit --full-tokens 64", "--fit chooses the pool sizes"),
        (f"{SMALL} --fit --max-wait 0 --max-running 1", "--max-wait 0 is out of reach"),
        (f"{SMALL} --backend hip", "hip"),
        (f"{SMALL} --plot plot.txt", "picture type"),
        (f"{SMALL} --plot absent/plot.png", "folder does not exist"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(run, words, cause):
    status, out, err = run(words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
