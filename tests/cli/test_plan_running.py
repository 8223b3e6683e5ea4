"""Plans from a running server. tests/sglang/test_plan_server.py has a real one's files."""

import json

import pytest

from tests.replay.model_configs import GPT_OSS_120B, LLAMA_3_8B, save

CHAT = "replay --burst 24x100x20 --max-new-tokens 900"
ARGUMENTS = {"model_path": "org/model", "tp_size": 2, "page_size": 16, "context_length": None, "dp_size": 1}
SUMMARY = (
    "max_total_num_tokens={}, chunked_prefill_size=2048, max_prefill_tokens=16384, max_running_requests={}, "
    "context_len=1024, available_gpu_mem=9.87 GB"
)
KV = "{}KV Cache is allocated. dtype: torch.bfloat16, #tokens: {}, K size: {gb:.2f} GB, V size: {gb:.2f} GB"
MAMBA = "Mamba Cache is allocated. max_mamba_cache_size: {}, conv_state size: 0.10GB, ssm_state size: {:.2f}GB "
STATEFUL = {"uses_mamba_radix_cache": True, "mamba_radix_cache_strategy": "extra_buffer", "max_running_requests": 64}


def info(full=4096, window=None, running=2048, state=None, **arguments):
    arguments = ARGUMENTS | {"chunked_prefill_size": 2048, "max_mamba_cache_size": None} | arguments
    windows = {"window_127": window} if window else {}
    memory = {"token_capacity": full, "token_capacity_swa": window, "token_capacity_window": windows}
    own = {"memory_usage": memory, "effective_max_running_requests_per_dp": running, "max_mamba_cache_size": state}
    return json.dumps(arguments | {"max_req_len": min(full, 1024), "internal_states": [arguments | own]})


def log(*lines, full=4096, running=2048, **arguments):
    lines = [f"server_args={ARGUMENTS | arguments}", *lines, SUMMARY.format(full, running), "ready to roll!"]
    return "".join(f"[2026-01-01 00:00:00 TP0] {line}\n" for line in lines)


def windows(full, window):
    return f"Use sliding window memory pool. full_layer_tokens={full}, swa_layer_tokens={window}"


@pytest.fixture
def command(run, tmp_path):
    def command(text, options="", traffic=CHAT, encoding="utf-8"):
        (tmp_path / "server").write_text(text, encoding)
        return run(f"{traffic} {options} --server-info", tmp_path / "server")

    return command


@pytest.fixture
def report(command):
    def report(text, options="", **settings):
        result = command(text, f"{options} --json", **settings)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return report


@pytest.mark.parametrize(
    ("text", "options", "sizes", "settings"),
    [
        (info(), "", {"full": 4096}, {"model": "dense", "page_size": 16}),
        (log(), "", {"full": 4096}, {"model": "dense", "page_size": 16}),
        (info(window=2048), "", {"full": 4096, "window": 2048}, {"model": "swa", "window": 128}),
        (log(windows(9000, 7200), windows(4096, 2048)), "--window 128", {"full": 4096, "window": 2048}, {}),
        (log("DSV4 pool sizes: full=4096, swa=1024, c4=1024"), "--window 128", {"full": 4096, "window": 1024}, {}),
        (info(state=40, running=8, **STATEFUL), "", {"full": 4096, "state": 40}, {"policy": "eager"}),
        (log(MAMBA.format(40, 3), running=8, **STATEFUL), "", {"full": 4096, "state": 40}, {"max_running": 40}),
        (info(state=8, running=8, disable_radix_cache=True), "", {"full": 4096, "state": 8}, {"max_running": 8}),
        (info(attn_dp_size=2), "", {"full": 4096}, {"requests": 12}),
        (
            log(
                "KVArena allocated: total_bytes=0.00 GB (=1048576 B), 2 band(s)",
                "  band 'mamba': grow=up, entry_bytes=3200, unit_entries=1",
                "  band 'full': grow=down, entry_bytes=256, unit_entries=1",
                enable_unified_memory=True,
            ),
            "",
            {"unified": 4096},
            {"state_tokens": 13},
        ),
    ],
    ids=lambda value: "file" if isinstance(value, str) and len(value) > 20 else None,
)
def test_a_servers_file_gives_the_pools_that_it_got(report, text, options, sizes, settings):
    result = report(text, options)
    assert result["plan"]["running"]["sizes"] == sizes and result["plan"]["context_tokens"] == 1024
    assert {name: result[name] for name in settings} == settings and result["completed"] == result["requests"]


def test_the_servers_pools_are_replayed_with_the_plugin_and_without(command, report):
    plan = report(info())["plan"]
    alone = report(info(), "--no-decode-reserve")["plan"]
    assert plan["with_plugin"] == plan["running"] and plan["without_plugin"] == alone["running"]
    assert plan["with_plugin"]["peak_running"] > plan["without_plugin"]["peak_running"]
    assert "with the plugin" in command(info()).out


@pytest.mark.parametrize("file", [info, log])
def test_a_server_that_sets_less_aside_gains_less(report, file):
    def without_plugin(**arguments):
        plan = report(file(**arguments), traffic="replay --burst 48x100x20 --max-new-tokens 900")["plan"]
        return plan["without_plugin"]["peak_running"]

    assert without_plugin(schedule_conservativeness=0.3) > without_plugin(schedule_conservativeness=1.0)
    assert without_plugin(schedule_conservativeness=0) > without_plugin()
    assert without_plugin(schedule_conservativeness=0.3) == without_plugin(attn_dp_size=2)  # which is its default


@pytest.mark.parametrize(
    ("text", "host_tokens"),
    [
        (info(enable_hierarchical_cache=True, hicache_ratio=2.5), 10240),
        (log(enable_hierarchical_cache=True, hicache_ratio=2.5), 10240),
        (log(KV.format("", 4096, gb=2), enable_hierarchical_cache=True, hicache_size=10), 9536),
        (info(enable_hierarchical_cache=True, hicache_host_memory_mode="buffer_only"), 0),
        (info(enable_hierarchical_cache=False, hicache_ratio=2.0), 0),
    ],
    ids=["info", "log", "in GB", "a buffer", "off"],
)
def test_a_servers_hierarchical_cache_is_replayed(report, text, host_tokens):
    assert report(text)["host_tokens"] == host_tokens


def test_a_plan_names_the_servers_settings_that_it_does_not_replay(command):
    usual = {"schedule_policy": "fcfs", "enable_mixed_chunk": False, "max_queued_requests": None}
    assert "leaves out" not in command(info(**usual)).out
    out = command(info(schedule_policy="lpm", pp_size=2, enable_hierarchical_cache=True, hicache_size=10)).out
    assert "leaves out the server's --schedule-policy, --pp-size" in out and "no hierarchical cache" in out


def test_a_running_servers_waits_are_shown_only_under_the_name_of_their_side(command):
    sizes, _ = command(info()).out.split("with the plugin")
    assert "4,096" in sizes and "wait" not in sizes
    out = command(info(), "--fit --no-decode-reserve").out
    assert out.index("without the plugin") < out.index("wait p99")


def test_the_flags_keep_the_servers_context_its_limits_and_its_drafts(report):
    drafts = {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 4}
    flags = report(info(attn_dp_size=2, running=48, **drafts), "--fit")["plan"]["best_split"]["sglang_flags"]
    assert flags == (
        "--page-size 16 --context-length 1024 --chunked-prefill-size 4096 --max-running-requests 96 "
        "--max-total-tokens 4096"
    )


def test_a_log_that_prices_the_pools_gets_a_better_split_of_the_same_memory(report):
    text = log(MAMBA.format(5, 1), KV.format("", 65536, gb=4), full=65536, running=1, **STATEFUL)
    plan = report(text, "--fit")["plan"]
    now, best = plan["running"], plan["best_split"]
    assert plan["unit_bytes"]["full"] == 131072 and best["sizes"]["state"] > 5
    assert best["total_gb"] <= now["total_gb"] and best["wait_seconds"]["max"] < now["wait_seconds"]["max"]


def test_a_config_gives_the_window_and_the_prices_that_the_file_lacks(command, report, tmp_path):
    result = report(log(windows(4096, 2048)), f"--model-config {save(tmp_path, GPT_OSS_120B)}")
    assert (result["window"], result["plan"]["unit_bytes"]) == (128, {"full": 18432, "window": 18432})
    assert "are not those of" in command(info(window=2048), f"--model-config {save(tmp_path, LLAMA_3_8B)}").err


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (json.dumps(json.loads(info()), indent=2), "utf-16"),
        (f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n{info()}", "utf-8"),
        (log(full=8192) + log(), "utf-8-sig"),
        ("".join(json.dumps({"log": line}) + "\n" for line in log().splitlines()), "utf-8"),
    ],
    ids=["PowerShell", "curl -i", "restarted", "Docker"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(report, text, encoding):
    assert report(text, encoding=encoding)["plan"]["running"]["sizes"] == {"full": 4096}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", "", "there are no pool sizes in it"),
        (info()[:-9], "", "it is not JSON"),
        (json.dumps(LLAMA_3_8B), "", "it has no internal_states"),
        (log().partition("\n")[2], "", "server_args= is missing"),
        (log() + log().partition("\n")[0], "", "the server had not sized its pools"),
        (log(**STATEFUL), "", "max_mamba_cache_size is missing"),
        (log(windows(4096, 2048)), "", "add --window or --model-config"),
        (info(enable_unified_memory=True), "", "only from the start-up log"),
        (info(disaggregation_mode="decode"), "", "only prefills or only decodes"),
        (info(full=10**10), "", "must be a whole number"),
        (info(), "--gpu H100", "leave out --gpu"),
        (info(), "--context-length 2048", "over the 1,024 tokens"),
    ],
    ids=lambda value: "file" if len(value) > 50 else None,
)
def test_a_file_that_does_not_give_the_pools_is_refused_with_the_cause(command, text, options, cause):
    status, out, err = command(text, options)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
