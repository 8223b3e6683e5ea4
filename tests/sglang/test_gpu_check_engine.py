"""`make gpu-check`'s engine steps, on a CPU."""

import random
import re
from pathlib import Path

import pytest
import torch

from tests.gpu_check import stages
from tests.gpu_check.engines import host_time, race, tokens
from tests.gpu_check.engines.models import TOKENS
from tests.gpu_check.engines.set_ups import CHECKS, MORE_ARGUMENTS, RACES
from tests.sglang.engines import around
from tests.sglang.forked import Died, run_forked

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="an engine runs on CPU only under the test shim")


def test_a_planted_double_free_is_reported_and_no_token_is_wrong():
    status, log = run_forked(tokens.main, "cpu", "double-free")
    assert status == 0 and re.search(r"^FOUND \d+ tokens in 64 answers.*'double_free': 1", log, re.MULTILINE), log


def check_with_a_wrong_slot():
    """One request's new token is stored in the padding slot, at every step."""
    from fusedpool.pools.kv import KVPool

    def misplacing(step, *args, **kwargs):
        slots, window_slots = step(*args, **kwargs)
        slots[0] = 0
        return slots, window_slots

    around(KVPool, "_step", misplacing)
    tokens.WAVES["cpu"], tokens.MARGINS["cpu"] = [4], tokens.MARGINS["cuda"]
    return tokens.main("cpu", "window")


def test_a_wrong_slot_shows_even_with_a_gpus_margin():
    status, log = run_forked(check_with_a_wrong_slot)
    assert status == 1 and "answers have a wrong token" in log


def errors_on_triton_attention():
    """In the log-probabilities of a prefill's token and a decode's. One token of the window seldom changes the best."""
    served = []

    def converse(engine, _waves):
        prompt, sampling = random.Random(0).choices(TOKENS, k=40), {"temperature": 0, "max_new_tokens": 2}
        answer = engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True)
        served.extend(logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"])
        return [(prompt, answer)]

    def errors(oracle, prompt, output):
        logprobs = oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        return (logprobs[range(2), output] - torch.tensor(served)).abs().tolist()

    tokens._converse, tokens._shortfall = converse, errors
    return tokens.serve("cpu", CHECKS["window"])["shortfalls"][0]


def test_a_window_on_triton_attention_is_the_oracles_in_prefill_and_decode():
    errors, _ = run_forked(errors_on_triton_attention, env={MORE_ARGUMENTS: '{"attention_backend": "triton"}'})
    assert max(errors) < 1e-3


def test_a_race_asks_for_its_stages_and_tells_both_sides_speed_and_where_the_time_goes(tmp_path):
    needs = range(1, 3)
    for stage in needs:
        stages.granted(tmp_path, stage).touch()
    status, log = run_forked(race.main, "cpu", "race-small", env={stages.FOLDER: str(tmp_path)})
    found = "\n".join(re.findall(r"^FOUND (.*)", log, re.MULTILINE))
    assert status == 0 and all(stages.asked(tmp_path, stage).exists() for stage in needs), found
    sides = re.findall(r"^  (\w+) .* tokens/s .* (\d+) running", found, re.MULTILINE)
    assert [side for side, _ in sides] == ["stock", "ours"] * 2
    assert int(sides[2][1]) < int(sides[3][1])  # Stock sets pages aside for all that a chat request asks for.
    assert re.search(r"^  launching the model +[1-9]\d* +[1-9]\d*$", found, re.MULTILINE)
    assert re.findall(r"^device, (\w+): none of the trace's [1-9]", found, re.MULTILINE) == ["stock", "ours"]


def test_a_race_ends_and_names_the_side_whose_engine_fails():
    with pytest.raises(Died, match="the engine failed on this side: ours"):
        run_forked(race.run, "cpu", RACES["race-small"].on_cpu, env={"FUSEDPOOL_BACKEND": "none-such"})


def test_the_functions_that_host_time_is_sorted_by_exist():
    import sglang

    import fusedpool

    srt = Path(sglang.__file__).with_name("srt")
    folders = srt / "managers", srt / "mem_cache", Path(fusedpool.__file__).parent
    text = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    assert set().union(*host_time.PARTS.values()) - set(re.findall(r"def (\w+)\(", text)) <= {"synchronize"}
