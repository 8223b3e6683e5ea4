"""`fusedpool doctor --model`, on SGLang's own reading of a model and its flags."""

import json

import pytest

from fusedpool.bench.survey import survey
from fusedpool.cli import main
from tests.sglang.engines import model_path
from tests.sglang.forked import run_forked

pytestmark = pytest.mark.sglang


@pytest.mark.parametrize(
    ("model", "flags", "serving"),
    [
        ("swa", "--tp 2", "admission pools fused_step conversations"),
        ("gdn", "", "admission pools fused_step state_slots conversations"),
        ("gdn", "--disable-radix-cache --enable-unified-memory", "admission pools unified fused_step"),
        ("dense", "--disaggregation-mode decode", "pools disaggregation fused_step"),
    ],
)
def test_the_features_follow_from_the_model_and_the_flags(model, flags, serving):
    features, _ = run_forked(survey, model_path(model), flags.split())
    assert features == dict.fromkeys(serving.split())


def test_a_quantization_that_needs_a_gpu_is_judged_without_one(capsys, monkeypatch):
    monkeypatch.delenv("SGLANG_USE_CPU_ENGINE", raising=False)
    flags = """--json-model-override-args '{"quantization_config": {"quant_method": "mxfp4"}}'"""
    assert main(["doctor", "--device", "cpu", "--json", "--model", model_path("swa"), "--server-flags", flags]) == 0
    assert json.loads(capsys.readouterr().out)["features"]["admission"] is None


def test_the_doctor_says_why_a_feature_would_be_off_and_under_strict_fails(capsys, monkeypatch):
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    flags = "--disaggregation-mode prefill --enable-streaming-session"
    assert main(["doctor", "--device", "cpu", "--json", "--model", model_path("dense"), "--server-flags", flags]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["features"] == {
        "pools": "it needs disaggregation, which is off",
        "disaggregation": "disaggregation with streaming sessions is not covered",
        "fused_step": "it needs pools, which is off",
    }
    assert "FUSEDPOOL_STRICT is set" in err
