"""The stored fingerprints, and altered copies of the installed SGLang that call themselves a nightly build."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from fusedpool.sglang import plugin
from fusedpool.sglang.features.disaggregation import hooks as disaggregation
from fusedpool.sglang.features.state_slots import cap
from fusedpool.sglang.features.state_slots import hooks as slot_hooks
from fusedpool.sglang.features.unified import hooks as unified_hooks
from fusedpool.sglang.startup import fingerprint, hooks, status
from tests.sglang import relied_on
from tests.sglang.runs import serve

pytestmark = pytest.mark.sglang

NIGHTLY = "1.1.0.dev20270104+g1a2b3c"
INSTALLED, STORED = status.sglang_folder(), json.loads(fingerprint.STORED.read_text())


class Copy:
    """Links to the installed files, until one is written."""

    def __init__(self, root):
        self.root, self.package = root, root / "sglang"
        shutil.copytree(INSTALLED, self.package, copy_function=os.symlink)
        (root / f"sglang-{NIGHTLY}.dist-info").mkdir()
        (root / f"sglang-{NIGHTLY}.dist-info/METADATA").write_text(f"Name: sglang\nVersion: {NIGHTLY}\n")
        self.env = {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}

    def write(self, file, text):
        (self.package / file).unlink()
        (self.package / file).write_text(text)

    def replace(self, file, old, new):
        text = (self.package / file).read_text()
        assert text.count(old) == 1
        self.write(file, text.replace(old, new))


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    """Every fingerprinted file has lost its comments and its layout, and has gained a function."""
    copy = Copy(tmp_path)
    for file in STORED:
        copy.write(file, ast.unparse(fingerprint.parse((INSTALLED / file).read_bytes())) + "\ndef added(): pass\n")
    copy.replace("srt/managers/scheduler.py", "Cache flushed successfully!", "The cache is empty.")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(status, "sglang_folder", lambda: copy.package)  # This process has imported the real one.
    return copy


def test_the_stored_fingerprints_are_up_to_date():
    assert relied_on.derive(INSTALLED) == STORED, "run `make fingerprints`"


def test_every_hook_has_a_fingerprint():
    source = relied_on.Source(INSTALLED)
    for target in (
        *hooks.HOOKS,
        *unified_hooks.HOOKS,
        *disaggregation.HOOKS,
        *cap.HOOKS,
        *slot_hooks.HOOKS,
        plugin.POOLS_BUILT,
        plugin.STATE_ASKED,
    ):
        file, name, rest = source.find(target)
        assert {name, ".".join([name, *rest])} & STORED[file]["names"].keys(), target


def test_a_nightly_build_with_other_changes_is_served(nightly):
    script = "import sys; from fusedpool.sglang import status; print(status.describe(), 'sglang' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", script], env=nightly.env, capture_output=True, text=True).stdout
    assert said.startswith(f"SGLang {NIGHTLY}, the same as 1.0.1 where") and said.endswith("and on False\n")
    run = serve("swa", "turns", count=2, new=8, env={**nightly.env, "FUSEDPOOL_STRICT": "1"})
    assert "The cache is empty." in run.log


def test_a_nightly_build_that_changed_what_is_relied_on_gets_stock_and_is_told_what(nightly):
    nightly.replace("srt/mem_cache/allocator/token.py", "if free_index.numel() == 0:", "if not free_index.numel():")
    nightly.replace("srt/mem_cache/common.py", "    if swa_dead and swa_alive:", "    if swa_alive and swa_dead:")
    nightly.replace("srt/managers/schedule_batch.py", "def maybe_evict_swa(self)", "def maybe_evict_swa(self, now=0)")
    reason = (
        f"SGLang {NIGHTLY} is untested (tested: 1.0.1), and has changed code that fusedpool relies on: "
        "srt/managers/schedule_batch.py:ScheduleBatch.maybe_evict_swa, "
        "srt/mem_cache/allocator/token.py:TokenToKVPoolAllocator, srt/mem_cache/common.py:free_kv_row_segments"
    )
    run = serve("swa", "turns", count=2, new=8, env=nightly.env, active=False)
    assert run.lines == [f"fusedpool inactive: {reason}"]
