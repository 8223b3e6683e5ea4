import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from fusedpool.replay.plan.gpus import GB
from tests.replay.model_configs import LLAMA_3_8B, PUBLISHED, save

SMALL = "replay --burst 6x1500x8"


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    for package in "sglang", "transformers":
        monkeypatch.setitem(sys.modules, package, None)  # A plan needs neither.

    def command(name, options, traffic=SMALL):
        return run(f"{traffic} {options} --model-config", save(tmp_path / name, PUBLISHED[name]))

    return command


@pytest.fixture
def report(command):
    def report(name, options, traffic=SMALL):
        result = command(name, f"{options} --json", traffic)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return report


def flags_of(pools):
    return dict(re.findall(r"--(\S+)(?: (?!--)(\S+))?", pools["sglang_flags"]))


@pytest.mark.parametrize(
    ("name", "kind", "tp"),
    [
        ("gpt-oss-120b", "swa", 2),
        ("gemma-3-27b", "swa", 2),
        ("qwen3-next-80b", "mamba", 4),
        ("deepseek-v3", "dense", 16),
    ],
)
def test_one_command_gives_the_least_memory_and_the_best_split_as_flags(command, report, name, kind, tp):
    result = report(name, "--gpu H100 --tp 2 --fit")
    plan = result["plan"]
    least, best = plan["pools"], plan["best_split"]
    assert (result["model"], plan["tp"], plan["fits"]) == (kind, tp, tp == 2)
    assert least["sizes"]["full"] == result["pool_tokens"]["full"]
    assert least["sglang_flags"] == result["fit"]["sglang_flags"]
    assert plan["free_gb"] - 0.05 < best["total_gb"] <= plan["free_gb"]
    text = command(name, "--gpu H100 --tp 2 --fit").out
    for pools in least, best:
        priced = sum(size * plan["unit_bytes"][pool] for pool, size in pools["sizes"].items())
        assert pools["total_gb"] == pytest.approx(priced / GB, abs=0.001)
        flags = flags_of(pools)
        assert (int(flags["tp-size"]), int(flags["max-total-tokens"])) == (tp, pools["sizes"]["full"])
        assert f"SGLang: {pools['sglang_flags']}\n" in text
    assert text.count("SGLang: ") == 2 and all(note in text for note in plan["assumptions"])


def test_weights_that_do_not_fit_are_said_plainly_with_what_would(command, report):
    status, out, err = command("deepseek-v3", "--gpu H100 --tp 2 --fit")
    assert (status, err.count("\n")) == (0, 1)
    assert "the weights do not fit 2 x H100, so this plan is for 16 x H100" in out and "planning for 16 x H100" in err
    ways = report("deepseek-v3", "--gpu H100 --tp 2 --fit")["plan"]["would_fit"]
    assert ways[:2] == ["--tp 16", "--gpu H200 --tp 8"] and ", ".join(ways) in out


@pytest.mark.parametrize(
    ("name", "options", "traffic", "ways"),
    [
        ("qwen3-next-80b", "--gpu H100 --tp 2", SMALL, "--tp 4, --gpu H200 --tp 2"),
        (
            "llama-3-8b",
            "--gpu 26",
            "replay --burst 8x4000x4 --max-wait 0 --chunk-tokens 32768 --mem-fraction-static 0.73",
            "--kv-cache-dtype fp8_e4m3, --mem-fraction-static 0.78",
        ),
    ],
)
def test_each_change_that_is_said_to_fit_does(report, name, options, traffic, ways):
    plan = report(name, f"{options} --fit", traffic)["plan"]
    assert plan["fits"] is False and set(ways.split(", ")) <= set(plan["would_fit"])
    for way in plan["would_fit"]:
        assert report(name, f"{options} --fit {way}", traffic)["plan"]["fits"], way


def test_weights_that_no_number_of_the_gpus_hold_are_refused_with_what_would(command):
    status, out, err = command("deepseek-v3", "--gpu L4 --tp 2 --fit")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "the weights do not fit 2 x L4" in err and "--gpu H100 --tp 16" in err


def test_room_for_more_running_requests_never_crowds_out_the_pools(report):
    plan = report("llama-3-8b", "--gpu H100 --weights-gb 64 --page-size 1 --fit", "replay --burst 40x4x2 --max-wait 0")[
        "plan"
    ]
    assert plan["fits"] and plan["best_split"]["total_gb"] > 0.7


def test_memory_under_the_least_gets_its_best_split_and_the_longer_wait(command, report):
    options, traffic = "--gpu 40 --mem-fraction-static 0.45 --fit", "replay --burst 12x4000x100"
    result = report("llama-3-8b", options, traffic)
    plan = result["plan"]
    assert plan["best_split"]["total_gb"] <= plan["free_gb"] < plan["pools"]["total_gb"]
    assert "mem-fraction-static" in flags_of(plan["best_split"]).keys() - flags_of(plan["pools"]).keys()
    assert plan["best_split"]["wait_seconds"]["max"] > result["fit"]["max_wait"]
    text = command("llama-3-8b", options, traffic).out
    assert "use the best split, where the longest wait is" in text and "SGLang, on larger GPUs: " in text


def test_without_a_gpu_there_is_the_least_memory_and_without_fit_no_flags(report):
    plan = report("gpt-oss-120b", "--fit")["plan"]
    assert (plan["free_gb"], plan["fits"], plan["best_split"]) == (None, None, None)
    assert "mem-fraction-static" not in flags_of(plan["pools"])
    plan = report("llama-3-8b", "--gpu H100 --full-tokens 1048576")["plan"]
    assert (plan["pools"]["total_gb"], plan["pools"]["sglang_flags"], plan["fits"]) == (128, None, False)


def test_the_gpu_sets_the_clock_and_the_chunk_unless_they_are_given(report):
    result = report("llama-3-8b", "--gpu L40S --fit")
    assert (result["step_ms"], flags_of(result["plan"]["pools"])["chunked-prefill-size"]) == (35, "4096")
    assert "not measured" in result["plan"]["assumptions"][0]
    result = report("llama-3-8b", "--gpu L40S --fit --step-ms 0 --token-us 3 --chunk-tokens 512")
    assert (result["step_ms"], flags_of(result["plan"]["pools"])["chunked-prefill-size"]) == (0, "512")
    assert result["plan"]["assumptions"][0].startswith("a step takes 0 ms + 3 us a token (")


def test_an_assumption_is_named_until_its_option_is_given(command):
    note = "- max_new_tokens: just the output"
    assert note in command("gpt-oss-120b", "").out and note not in command("gpt-oss-120b", "--max-new-tokens 50").out


@pytest.fixture
def chat(tmp_path):
    """The words that replay 40 short requests, from a table with these further columns and cells."""

    def chat(columns="", cells=""):
        path = tmp_path / f"chat{columns}.csv"
        path.write_text(f"timestamp_s,prompt_tokens,completion_tokens{columns}\n" + f"0,200,20{cells}\n" * 40)
        return f"replay {path}"

    return chat


@pytest.mark.parametrize("planned", [True, False])
def test_pools_for_a_log_without_limits_are_sized_for_requests_that_set_none(run, chat, tmp_path, planned):
    def sizes(traffic, option=""):
        model = f"--model-config {save(tmp_path, LLAMA_3_8B)} --context-length 1024" if planned else ""
        words = f"{traffic} --fit --max-wait 0.5 --no-decode-reserve --json {model} {option}"
        return json.loads(run(words).out)["pool_tokens"]

    assert sizes(chat()) == sizes(chat(",max_tokens", ",-1")) != sizes("replay --burst 40x200x20")
    assert sizes(chat(), "--ignore-eos") == sizes("replay --burst 40x200x20")


def test_where_limits_are_not_known_the_sides_are_compared_at_both_ends(command, report, chat):
    options = "--full-tokens 16384"
    plan, exact = (report("llama-3-8b", f"{options} {option}", chat())["plan"] for option in ("", "--ignore-eos"))
    assert plan["without_plugin"]["peak_running"] < 10 and exact["without_plugin"]["peak_running"] == 40
    assert plan["best_case"] == {side: exact[side] for side in ("with_plugin", "without_plugin")}
    text = command("llama-3-8b", options, chat()).out
    assert "if they set no limit" in text and "if they ask for just their output" in text
    for traffic in chat(",max_tokens", ",-1"), f"{chat()} --max-new-tokens 99", f"{chat()} --ignore-eos", SMALL:
        assert report("llama-3-8b", options, traffic)["plan"]["best_case"] is None


@pytest.mark.filterwarnings("ignore")
def test_a_limit_that_the_log_hides_is_not_known_either(report):
    log = Path(__file__).parents[1] / "replay/logs/sglang-requests-level-0.txt"
    assert report("llama-3-8b", "", f"replay {log}")["plan"]["best_case"]


@pytest.mark.parametrize(("option", "context"), [("", 131072), ("--context-length 4096", 4096)])
def test_all_flags_keep_the_models_context_unless_less_is_asked_for(report, option, context):
    plan = report("gpt-oss-120b", f"--gpu H100 --tp 2 --fit {option}")["plan"]
    for pools in plan["pools"], plan["best_split"], plan["without_plugin"]:
        assert int(flags_of(pools)["context-length"]) == context < pools["sizes"]["full"]


def test_gpus_that_cannot_hold_the_context_get_no_flags_to_deploy_until_a_shorter_one_is_asked_for(command, report):
    options = "--gpu H100 --mem-fraction-static 0.72 --fit"
    plan = report("gemma-3-27b", options)["plan"]
    longest = plan["longest_context"]
    assert (plan["fits"], plan["best_split"]) == (False, None)
    assert f"give a --context-length of at most {longest}" in command("gemma-3-27b", options).out
    assert report("gemma-3-27b", f"{options} --context-length {longest}")["plan"]["best_split"]
    assert not report("gemma-3-27b", f"{options} --context-length {longest + 2048}")["plan"]["best_split"]


def test_gpus_that_cannot_hold_the_context_still_compare_both_sides_at_one_running_limit(report):
    plan = report("gemma-3-27b", "--gpu H100 --mem-fraction-static 0.72 --fit")["plan"]
    assert plan["best_split"] is None
    assert plan["without_plugin"]["max_running"] == plan["with_plugin"]["max_running"] > 1


def test_the_context_that_is_said_to_fit_allows_for_the_running_requests(report):
    options = "--gpu H100 --tp 4 --mem-fraction-static 0.5 --fit --draft-tokens 3 --max-wait 0.1"
    traffic = "replay --burst 12x100x8"
    shorter = report("qwen3-next-80b", options, traffic)["plan"]["would_fit"][-1]
    assert shorter.startswith("--context-length")
    assert report("qwen3-next-80b", f"{options} {shorter}", traffic)["plan"]["fits"]


def test_beside_a_long_context_the_request_table_leaves_the_window_pool_its_headroom(report):
    plan = report("gpt-oss-120b", "--gpu H100 --tp 8 --mem-fraction-static 0.119 --fit", "replay --burst 6x200x8")[
        "plan"
    ]
    least, best = plan["pools"], plan["best_split"]
    headroom = best["sizes"]["window"] / least["sizes"]["window"]
    assert headroom > best["max_running"] / least["max_running"] / 2 > 1


def test_a_long_context_takes_its_request_table_out_of_the_pools(report):
    options = "--gpu H100 --tp 4 --fit --max-running 256"
    long, short = (report("qwen3-next-80b", f"{options} --context-length {n}")["plan"] for n in (262144, 2048))
    assert short["free_gb"] - long["free_gb"] == pytest.approx(256 * 4 * 262144 / GB, rel=0.02)


def test_a_plan_says_what_its_memory_serves_on_either_side_and_which_its_flags_are_for(command, report):
    options = "--gpu 40 --mem-fraction-static 0.42 --max-new-tokens 4000 --max-running 40 --fit"
    traffic = "replay --burst 40x200x20"
    ours, stock = (report("llama-3-8b", f"{options} {side}", traffic)["plan"] for side in ("", "--no-decode-reserve"))
    assert (ours["flags_for"], stock["flags_for"]) == ("plugin", "stock")
    assert ours["best_split"] == ours["with_plugin"] == stock["with_plugin"]
    assert stock["best_split"] == stock["without_plugin"] == ours["without_plugin"]
    assert ours["with_plugin"]["peak_running"] > 2 * ours["without_plugin"]["peak_running"]
    assert "the flags are for SGLang with the fusedpool plugin" in command("llama-3-8b", options, traffic).out


def test_without_the_plugin_the_same_memory_has_more_state_slots(report):
    plan = report("qwen3-next-80b", "--gpu H100 --tp 4 --fit --context-length 2048")["plan"]
    ours, stock = plan["with_plugin"], plan["without_plugin"]
    assert stock["sizes"]["state"] > ours["sizes"]["state"]
    assert stock["total_gb"] == pytest.approx(ours["total_gb"], abs=0.001)


@pytest.mark.parametrize(
    ("name", "gpu", "page"), [("llama-3-8b", "H100", 1), ("qwen3-next-80b", "H200", 1), ("qwen3-next-80b", "GB300", 64)]
)
def test_the_page_size_is_the_gpus_default(report, name, gpu, page):
    assert report(name, f"--gpu {gpu} --tp 2")["page_size"] == page


def test_a_tp_that_cuts_fp8_blocks_is_refused_and_never_advised(run, tmp_path):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = save(tmp_path, PUBLISHED["qwen3-next-80b"], quantization_config=blocks)
    cut, crowded = (run(f"{SMALL} --fit --gpu L4 --tp {tp} --model-config", config) for tp in (8, 1))
    assert cut.status == 2 and "quantization blocks of 128; these values of --tp work: 1, 2, 4\n" in cut.err
    assert crowded.status == 2 and "--gpu H100 --tp 2" in crowded.err and "--tp 8" not in crowded.err


def test_the_models_own_draft_layer_takes_weights_a_kv_layer_and_scratch_states(report):
    options = "--gpu H200 --tp 2 --fit --max-running 64"
    plain, drafting = (report("qwen3-next-80b", f"{options} --draft-tokens {n}")["plan"] for n in (0, 3))
    assert drafting["unit_bytes"]["full"] * 12 == plain["unit_bytes"]["full"] * 13
    added_gb = drafting["weights_gb"] - plain["weights_gb"]
    assert added_gb == pytest.approx((512 * 3 * 2048 * 512 + 2 * 151936 * 2048) / GB, rel=0.03)
    assert plain["free_gb"] - drafting["free_gb"] > added_gb + 0.2
    flags = {name: value for name, value in flags_of(drafting["best_split"]).items() if name.startswith("speculative")}
    assert flags == {
        "speculative-algorithm": "EAGLE",
        "speculative-num-steps": "3",
        "speculative-eagle-topk": "1",
        "speculative-num-draft-tokens": "4",
    }


def test_a_separate_draft_model_takes_its_own_weights_and_its_path_stays_text(run, tmp_path):
    draft = save(tmp_path / "my $draft", LLAMA_3_8B, architectures=["LlamaForCausalLMEagle3"], num_hidden_layers=1)
    words = f"{SMALL} --gpu H100 --fit --json --draft-tokens 2 --model-config {save(tmp_path, LLAMA_3_8B)}"
    assert "give --draft-weights-gb" in run(f"{words} --draft-config", draft).err
    plan = json.loads(run(f"{words} --draft-weights-gb 1 --draft-config", draft).out)["plan"]
    assert plan["weights_gb"] == pytest.approx(14.96 + 1 + 4 * 128256 * 4096 / GB, abs=0.01)
    assert plan["unit_bytes"] == {"full": 33 * 4096}
    flags = shlex.split(plan["best_split"]["sglang_flags"])
    assert "EAGLE3" in flags and flags[flags.index("--speculative-draft-model-path") + 1] == str(draft.parent)


def test_with_dp_attention_a_scheduler_gets_its_share_of_the_requests_and_of_the_limits(report):
    result = report("qwen3-next-80b", "--gpu H200 --tp 4 --attn-dp-size 2 --ep-size 4 --fit")
    best, alone = result["plan"]["best_split"], report("qwen3-next-80b", "--gpu H200 --tp 2")["plan"]
    assert (result["requests"], result["plan"]["unit_bytes"]) == (3, alone["unit_bytes"])
    flags = {name: int(value) for name, value in flags_of(best).items() if value.isdigit()}
    assert (flags["attn-dp-size"], flags["ep-size"], flags["max-total-tokens"]) == (2, 4, best["sizes"]["full"])
    assert flags["max-running-requests"] == 2 * best["max_running"]
    assert flags["max-mamba-cache-size"] == 2 * best["sizes"]["state"]


def test_the_least_memory_spends_the_allowed_wait_on_the_dearest_pool(run, report, tmp_path):
    rows = "".join(f"{n / 100},{20 + 37 * n % 200},{3 + 5 * n % 17}\n" for n in range(16))
    (tmp_path / "log.csv").write_text(f"timestamp,input_length,output_length\n{rows}")
    traffic = f"replay {tmp_path / 'log.csv'} --time-unit s --ignore-eos --fit --max-wait 0.3"
    unpriced = json.loads(run(f"{traffic} --model mamba --json").out)
    assert report("qwen3-next-80b", "", traffic)["state_slots"] < unpriced["state_slots"]


def test_a_unified_pool_takes_all_the_memory_and_prices_a_slot_by_the_model(report):
    result = report("nemotron-3-nano", "--gpu H100 --tp 2 --fit --unified")
    plan, units = result["plan"], result["plan"]["unit_bytes"]
    assert 0 <= result["state_tokens"] - units["state"] / units["full"] < 1
    assert plan["best_split"]["pool_gb"] == {"unified": pytest.approx(plan["free_gb"], abs=0.01)}


@pytest.mark.filterwarnings("default")
def test_requests_beyond_the_models_context_are_left_out_with_a_warning(command, tmp_path):
    (tmp_path / "log.csv").write_text("timestamp,input_length,output_length\n0,8190,9\n1,8180,12\n2,50,5\n")
    status, out, err = command("llama-3-8b", "--fit --json", f"replay {tmp_path / 'log.csv'} --time-unit s")
    result = json.loads(out)
    assert (status, result["completed"], flags_of(result["plan"]["pools"])["context-length"]) == (0, 2, "8192")
    assert err.startswith("warning: 1 of 3 requests are left out")


def test_the_manual_describes_every_key_of_the_plan(report):
    manual = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    plan = report("llama-3-8b", "--gpu H100 --fit")["plan"]
    assert {key for key in {*plan, *plan["pools"]} if f"`{key}`" not in manual} == set()


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        (
            "--tp 3",
            {},
            "32 attention heads and 8 KV heads; these values of --tp work: 1, 2, 4, 8, 16",
        ),
        ("--gpu H1000", {}, "--gpu takes one GPU's memory"),
        ("--context-length 9000", {}, "over the model's 8,192 tokens"),
        ("--tp 2 --attn-dp-size 2", {}, "no DP attention for LlamaForCausalLM"),
        ("--tp 2 --ep-size 2", {}, "this model has none"),
        ("--draft-config draft.json", {}, "add --draft-tokens"),
        ("--gpu B200 --page-size 1", {}, "in pages of 64 tokens"),
        ("--model mamba", {}, "describes a dense model"),
        ("--window 64", {}, "leave out --window"),
        ("--mem-fraction-static 0.9", {}, "add --gpu"),
        ("--gpu 80 --mem-fraction-static nan", {}, "--mem-fraction-static"),
        ("--weights-gb nan", {}, "--weights-gb"),
        ("--kv-cache-dtype fp4", {}, "--kv-cache-dtype"),
        ("", {"architectures": ["Novel\nForCausalLM"]}, "is not known; leave out --model-config"),
        ("", {"max_position_embeddings": 1024}, "longer than the model's context of 1,024 tokens"),
        ("", {"quantization_config": {"quant_method": "fp8", "kv_cache_quant_algo": 8}}, "must be a str"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(run, tmp_path, options, changes, cause):
    status, out, err = run(f"{SMALL} --fit {options} --model-config", save(tmp_path, LLAMA_3_8B, **changes))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpu H100", "add --model-config"),
        ("--tp 2", "add --model-config"),
        ("--model-config org/model.json", "cannot read org/model.json"),
    ],
)
def test_a_plan_without_a_config_is_refused(run, options, cause):
    status, _, err = run(f"{SMALL} {options}")
    assert status == 2 and cause in err
