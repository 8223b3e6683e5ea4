"""The stored fingerprints, and altered copies of the installed SGLang that call themselves a nightly build.

`serve` holds every token against transformers', and checks which features serve.
"""

import ast
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fusedpool.sglang.startup import fingerprint, status
from fusedpool.sglang.startup.catalog import ALL_TRAITS, FEATURES, features_used_by
from tests.sglang import relied_on, traffic, unified_runs, upgrade, workers
from tests.sglang.forked import run_forked
from tests.sglang.runs import DRAFTS, LAZY, features_off, serve
from tests.sglang.test_grid import CHAT, WINDOW_CHAT

pytestmark = pytest.mark.sglang

NIGHTLY = "1.1.0.dev20270104+g1a2b3c"
INSTALLED, STORED = status.sglang_folder(), json.loads(fingerprint.STORED.read_text())
SCHEDULER, BATCH = "srt/managers/scheduler.py:Scheduler", "srt/managers/schedule_batch.py:ScheduleBatch"
OWN_CODE = {
    "admission": "srt/managers/scheduler_components/prefill_admission.py:PrefillAdder._swa_new_tokens",
    "pools": "srt/mem_cache/common.py:release_kv_cache",
    "fused_step": f"{BATCH}.check_decode_mem",
    "state_slots": "srt/mem_cache/kv_cache_configurator.py:KVCacheConfigurator._calculate_mamba_ratio",
    "conversations": "srt/mem_cache/unified_radix_cache.py:UnifiedRadixCache._match_tree",
    "unified": "srt/mem_cache/kv/alloc/chain.py:take_new_pages",
    "disaggregation": "srt/disaggregation/decode.py:DecodePreallocQueue._pre_alloc",
}


class Copy:
    """Links to the installed files, until one is written."""

    def __init__(self, root):
        self.root, self.package = root, root / "sglang"
        self.package.symlink_to(INSTALLED)
        (root / f"sglang-{NIGHTLY}.dist-info").mkdir()
        (root / f"sglang-{NIGHTLY}.dist-info/METADATA").write_text(f"Name: sglang\nVersion: {NIGHTLY}\n")
        self.env = {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}

    def write(self, file, text):
        for folder in reversed(Path(file).parents):
            for own in folder, folder / "__pycache__":  # Python must write no compiled file into the installed one.
                if (self.package / own).is_symlink():
                    (self.package / own).unlink()
                    (self.package / own).mkdir()
                    for entry in (INSTALLED / own).iterdir():
                        (self.package / own / entry.name).symlink_to(entry)
        (self.package / file).unlink()
        (self.package / file).write_text(text)

    def replace(self, file, old, new):
        text = (self.package / file).read_text()
        assert text.count(old) == 1
        self.write(file, text.replace(old, new))

    def begin_with(self, place, statement):
        """Put a statement first in the function or class at `file:name`."""
        file, _, name = place.partition(":")
        tree = fingerprint.parse((self.package / file).read_bytes())
        fingerprint.find(tree, name)[0].body[:0] = ast.parse(statement).body
        self.write(file, ast.unparse(tree))

    def change(self, feature):
        """Change, to no effect, code that only `feature` relies on."""
        self.begin_with(OWN_CODE[feature], "unused = 1")
        return partial(judge_by, self.package)


def judge_by(package):
    """Have the plugin take the installed SGLang for a copy that behaves alike, which spares importing the copy."""
    status.sglang_folder, status.sglang_version = lambda: package, lambda: NIGHTLY


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # which a spawned process inherits
    return Copy(tmp_path)


def fingerprinted(features, traits):
    tables = (fingerprint.for_traits(STORED["features"][name]["fingerprints"], traits) for name in features)
    return set().union(*tables)


def test_the_stored_fingerprints_are_up_to_date():
    assert relied_on.derive(INSTALLED) == STORED, "run `make fingerprints`"


def test_a_dense_server_and_admission_rely_on_few_fingerprints():
    assert (
        len(fingerprinted([fingerprint.START_UP, "admission", "pools", "fused_step", "conversations"], {"static"}))
        <= 150
    )
    for traits in ALL_TRAITS - {"static"}, ALL_TRAITS - {"unified"}:
        assert len(fingerprinted([fingerprint.START_UP, "admission"], traits)) <= 25


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("name", FEATURES)
def test_every_hooks_target_is_checked(name):
    from fusedpool.sglang.features.disaggregation import hooks
    from fusedpool.sglang.startup.selection import feature_class
    from tests.sglang.parts import configurator

    source, checked = (
        relied_on.Source(INSTALLED),
        fingerprint.for_traits(STORED["features"][name]["signatures"], ALL_TRAITS),
    )
    targets = {*feature_class(name)(configurator(), ALL_TRAITS - {"pipeline"}).hooks()}
    for target in targets | (hooks._PREFILL_HOOKS.keys() if name == "disaggregation" else set()):
        assert source.listed(target.removeprefix("sglang.srt.")) & checked, target


@pytest.mark.parametrize(
    ("file", "old", "traits", "features"),
    [
        ("mem_cache/kv/alloc/chain.py", "def _settle_state_free_group", "static window mamba", set()),
        ("mem_cache/kv/alloc/chain.py", "def _settle_state_free_group", "unified", {"unified", "fused_step"}),
        ("arg_groups/fields/memory.py", "    enable_flexkv", "static", {fingerprint.START_UP}),
        ("runtime_context.py", "def _set", "static mamba", {"state_slots"}),
    ],
)
def test_a_renamed_member_counts_where_it_is_used(nightly, file, old, traits, features):
    nightly.write(f"srt/{file}", (INSTALLED / "srt" / file).read_text().replace(old, f"{old}_renamed"))
    used = fingerprint.START_UP, *features_used_by(frozenset(traits.split()))
    assert {name for name in used if fingerprint.changes(nightly.package, name, traits.split())} == features


def test_a_dense_server_keeps_every_feature_where_other_code_has_changed(nightly):
    """Every checked file loses its comments and its layout. Code changes that only other servers rely on."""
    for file in STORED["files"]:
        nightly.write(file, ast.unparse(fingerprint.parse((INSTALLED / file).read_bytes())) + "\ndef added(): pass\n")
    nightly.replace("srt/managers/scheduler.py", "Cache flushed successfully!", "The cache is empty.")
    nightly.begin_with(f"{BATCH}.maybe_evict_swa", "unused = 1")
    for feature in ("state_slots", "unified", "disaggregation"):
        nightly.change(feature)
    run = serve("dense", "turns", count=2, new=8, env={**nightly.env, "FUSEDPOOL_STRICT": "1"})
    assert "The cache is empty." in run.log and run.lines[0].endswith(
        "features admission, pools, fused_step, conversations"
    )


def test_admission_serves_on_where_the_step_has_changed_in_a_way_that_the_fused_step_would_break(nightly):
    nightly.begin_with(f"{BATCH}.prepare_for_decode", "self.prepared = True")
    nightly.begin_with(f"{SCHEDULER}.run_batch", "assert not batch.forward_mode.is_decode() or batch.prepared")
    run = serve("dense", "turns", "chat", count=4, new=8, env=nightly.env, off=("pools", "fused_step"))
    changed = f"SGLang {NIGHTLY} has changed code that it relies on: {SCHEDULER}.run_batch"
    assert f"fusedpool pools is off: {changed}" in run.log and "fusedpool fused_step is off: " in run.log

    script = "import sys; from fusedpool.sglang.startup import status as s; print(s.describe_features(), sys.modules)"
    said = subprocess.run([sys.executable, "-c", script], env=nightly.env, capture_output=True, text=True).stdout
    assert f"'admission': None, 'pools': '{changed}" in said and "'sglang':" not in said


def serve_stubbed(prepare, kind):
    prepare()
    return traffic.serve(kind)


@pytest.mark.parametrize("kind", [replace(CHAT, count=160), WINDOW_CHAT], ids=["dense", "window"])
def test_admission_keeps_its_gain_on_stocks_allocators(nightly, kind):
    nightly.begin_with(f"{BATCH}.prepare_for_decode", "unused = 1")
    nightly.begin_with(f"{SCHEDULER}.run_batch", "unused = 1")
    alone, log = run_forked(serve_stubbed, partial(judge_by, nightly.package), kind)
    stock, ours = (run_forked(traffic.serve, kind, env={name: "1"})[0] for name in (status.DISABLE, status.STRICT))
    assert "pools is off" in log and alone["outputs"] == stock["outputs"]
    assert alone["work"] < 0.95 * stock["work"] and alone["work"] == pytest.approx(ours["work"], rel=0.01)


FEW_SLOTS = {**LAZY, "max_mamba_cache_size": 12, "max_running_requests": None}
TIGHT_WINDOW = {"max_total_tokens": 1024, "swa_full_tokens_ratio": 0.5}


@pytest.mark.parametrize(
    ("feature", "others", "model", "server"),
    [
        ("admission", ["state_slots", "conversations"], "gdn", FEW_SLOTS),
        ("conversations", [], "swa", TIGHT_WINDOW),
        ("pools", ["fused_step"], "swa", TIGHT_WINDOW),
        ("fused_step", [], "swa", TIGHT_WINDOW),
        ("fused_step", [], "gdn", FEW_SLOTS),
        ("state_slots", [], "gdn", FEW_SLOTS),
    ],
)
def test_the_other_features_serve_rightly_where_ones_code_has_changed(nightly, feature, others, model, server):
    run = serve(model, "turns", count=4, new=30, prepare=nightly.change(feature), off=[feature, *others], **server)
    assert run.cached and run.ranks[0]["features"][feature]["reason"].endswith(OWN_CODE[feature])


def test_drafts_serve_rightly_where_the_fused_steps_code_has_changed(nightly):
    run = serve("dense", "repeats", count=1, new=6, prepare=nightly.change("fused_step"), off=["fused_step"], **DRAFTS)
    assert run.drafts_accepted


@pytest.mark.parametrize(
    ("feature", "others"), [("unified", {"pools", "fused_step", "state_slots"}), ("fused_step", set())]
)
def test_the_other_features_serve_unified_memory_rightly_where_ones_code_has_changed(nightly, feature, others):
    run = unified_runs.serve("window+state", "turns", prepare=nightly.change(feature), env={status.STRICT: "0"})
    assert run.cached and features_off(run.rank) == {feature, *others}


@pytest.mark.parametrize("feature", ["disaggregation", "fused_step"])
def test_workers_serve_rightly_where_a_features_code_has_changed(nightly, feature):
    prepare, active = dict.fromkeys(workers.ROLES, (nightly.change(feature),)), feature != "disaggregation"
    env = {status.STRICT: "0", status.DISABLE: "0"}
    run = workers.serve("swa", ("wave", 4, 40, 8), prepare=prepare, env=env, active=active)
    assert run.log.count(OWN_CODE[feature]) == 2 and not run.errors


def test_an_upgrade_shows_each_features_changes_and_runs_its_tests(nightly, capsys, monkeypatch):
    nightly.change("admission")
    nightly.replace("srt/mem_cache/kv/alloc/chain.py", "def take_new_pages(", "def take_pages(")
    runs = []

    def failing_the_second(command, env):
        runs.append(("tests/sglang/test_grid.py" in command, Path(env["PYTHONPATH"].split(":")[0], "sglang").resolve()))
        return len(runs) - 1

    monkeypatch.setattr(subprocess, "call", failing_the_second)
    assert upgrade.main(nightly.package) == 1
    said = capsys.readouterr().out
    found = [said.index(words) for words in ("== admission", "+    unused = 1", "== unified", "-def take_new_pages")]
    assert found == sorted(found) and said.endswith("admission: its tests pass\nunified: its tests FAIL\n")
    assert runs == [(True, nightly.package.resolve()), (False, nightly.package.resolve())]


def test_every_test_that_an_upgrade_names_is_there():
    names = {name for names in upgrade.TESTS.values() for name in names.split()}
    assert upgrade.TESTS.keys() == STORED["features"].keys()
    assert all(Path(__file__).with_name(f"test_{name}.py").exists() for name in names)
