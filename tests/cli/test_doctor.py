import json

import pytest

from fusedpool.sglang.startup import status as plugin_status
from fusedpool.tuning.settings import Setting
from tests.rig.tables import SHORT, host_widths, plant, tables  # noqa: F401


@pytest.fixture
def doctor(run, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return lambda words="": run(f"doctor --device cpu {words}")


def test_it_lists_versions_the_plugin_and_why_a_back_end_cannot_run(doctor):
    status, out, err = doctor("--json")
    result = json.loads(out)
    (device,) = result["devices"]
    assert (status, err, result["ok"], device["tuning"]) == (0, "", True, "default")
    assert result["versions"]["torch"] and "SGLang" in result["sglang"]
    statuses = {name: check["status"] for name, check in device["backends"].items()}
    assert statuses == {"auto": "ok", "cpu": "ok", "triton": "unusable", "cuda": "unusable", "hip": "unusable"}
    assert "needs an AMD GPU" in doctor().out


@pytest.mark.usefixtures("host_widths")
def test_it_checks_the_tuned_kernels_and_a_difference_is_status_1(doctor, tables, monkeypatch):  # noqa: F811
    plant(monkeypatch, "evict", SHORT, lambda kernel: lambda blocks, args: None)
    assert doctor().status == 0
    path = tables.write({"evict": SHORT})
    status, out, err = doctor()
    assert (status, err.count("\n")) == (1, 1) and "cpu on cpu: evict differs from the reference" in err
    assert str(path) in out


def test_a_back_end_that_raises_is_a_failure_and_not_a_traceback(doctor, monkeypatch):
    plant(monkeypatch, "free", Setting("cpu"), lambda kernel: 1 / 0)
    status, out, _ = doctor("--json")
    assert status == 1
    assert json.loads(out)["devices"][0]["backends"]["cpu"] == {"status": "failed", "detail": "division by zero"}


def test_a_corrupt_table_is_named_and_is_no_failure(doctor, tables):  # noqa: F811
    tables.path().write_text("")
    status, out, _ = doctor()
    assert status == 0 and f"{tables.path()} is corrupt" in out


def test_a_bad_device_is_one_line_and_status_2(run):
    status, out, err = run("doctor --device tpu")
    assert (status, out, err.count("\n")) == (2, "", 1)


@pytest.fixture
def beside_sglang(monkeypatch):
    monkeypatch.setattr(plugin_status, "sglang_version", lambda: "1.0.1")
    monkeypatch.setattr(plugin_status.metadata, "entry_points", lambda **_: ["ours"])


@pytest.mark.usefixtures("beside_sglang")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("FUSEDPOOL_STRICT=1 SGLANG_PLUGINS=other", "FUSEDPOOL_STRICT asks for the plugin, but the plugin is left out"),
        ("FUSEDPOOL_STOP_ON_FAULT=1 SGLANG_PLUGINS=other", "FUSEDPOOL_STOP_ON_FAULT asks for the plugin"),
        ("FUSEDPOOL_STRICT=1 SGLANG_DEBUG_MEMORY_POOL=1", "serve in full: pools: SGLANG_DEBUG_MEMORY_POOL"),
        ("FUSEDPOOL_DISABLE_FEATURES=pools,admision", "names 'admision', and the features are admission, pools"),
        ("FUSEDPOOL_STRICT=1 FUSEDPOOL_DISABLE=1", "turned off by FUSEDPOOL_DISABLE"),
        ("FUSEDPOOL_BACKEND=cudaa", "FUSEDPOOL_BACKEND: there is no back end 'cudaa'"),
        ("FUSEDPOOL_BACKEND=hip", "it needs an AMD GPU"),
        ("FUSEDPOOL_STRIKT=1", "did you mean FUSEDPOOL_STRICT?"),
        ("FUSEDPOOL_STRICT=1 FUSEDPOOL_BACKEND=cpu FUSEDPOOL_DISABLE_RESERVE=1 SGLANG_PLUGINS=a,fusedpool", None),
        ("FUSEDPOOL_DISABLE=1 FUSEDPOOL_BACKEND=hip FUSEDPOOL_HOME=anywhere", None),
        ("SGLANG_PLUGINS=other", None),
    ],
)
def test_settings_that_ask_for_what_will_not_happen_are_status_1(doctor, monkeypatch, settings, words):
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))
    status, out, err = doctor("--json")
    assert (status, json.loads(out)["ok"], err.count("\n")) == ((1, False, 1) if words else (0, True, 0))
    assert words is None or words in err


@pytest.mark.parametrize("version", [None, "0.9"])
def test_strict_needs_an_sglang_that_the_plugin_serves(doctor, monkeypatch, version):
    monkeypatch.setattr(plugin_status, "sglang_version", lambda: version)
    monkeypatch.setenv("FUSEDPOOL_STRICT", "1")
    assert doctor().status == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [("--server-flags=--tp=2", "--server-flags needs --model"), ("--model tiny", "tiny: SGLang is not installed")],
)
def test_a_model_cannot_be_judged_without_sglang_nor_flags_without_a_model(doctor, monkeypatch, words, message):
    monkeypatch.setattr(plugin_status, "sglang_version", lambda: None)
    status, _, err = doctor(words)
    assert status == 2 and message in err
