"""What a fingerprint sees and what it overlooks, and the verdict that follows. None of this needs SGLang."""

import json

import pytest

from fusedpool.sglang.startup import fingerprint, status
from tests.sglang import relied_on

SOURCE = '''
LIMIT = 3

class Base:
    def inherited(self): return 1

class Pool(Base):
    size: int = 0

    def __init__(self):
        self.rows, self.held = [], 0

    @property
    def name(self): return f"pool {self.size!r:>{LIMIT}} " "of" f"{self.rows}\\N{SNOWMAN}"

    @name.setter
    def name(self, value): raise TypeError

    def free(self, slots: list, *, owned=False) -> None:
        """Free them."""
        with self.lock as (a, b), self.other:
            self.rows += [slot for slot in slots if slot > 0]  # not padding
        return {**a, 1: u"one"}, lambda x=None: x[1:, ...]

    def unused(self): return 2

if LIMIT:
    def helper(): return 0.5
'''
NAMES = ["LIMIT", "Base", "Pool.size", "Pool.held", "Pool.name", "Pool.free", "Pool.inherited", "helper"]


def fingerprints_of(source):
    return fingerprint.fingerprints(fingerprint.parse(source.encode()), NAMES)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("# not padding", "# reworded", None),
        ('"""Free them."""', "", None),
        ("class Base:", 'class Base:\n    """A docstring."""\n', None),
        ("[slot for slot in slots if slot > 0]", "[\n slot\n for slot in (slots)\n if slot>0x0\n]", None),
        ('" "of" f"', "of", None),
        ('u"one"', "'one'", None),
        ("slots: list, *, owned=False) -> None", "slots: 'list[int]', *, owned: bool = False,)", None),
        ("return 2", "return 3", None),
        ("[], 0", "[], 1", None),
        ("slot > 0", "slot >= 0", "Pool.free"),
        ("owned=False", "owned=0", "Pool.free"),
        ("*, owned", "owned", "Pool.free"),
        ("        return {**a", "            return {**a", "Pool.free"),
        ("    def free", "    @staticmethod\n    def free", "Pool.free"),
        ("def free", "def release", "Pool.free"),
        ("raise TypeError", "pass", "Pool.name"),
        ("size!r", "size!s", "Pool.name"),
        ('"of"', '"off"', "Pool.name"),
        ("int = 0", "int = 1", "Pool.size"),
        ("self.held", "self.taken", "Pool.held"),
        ("def unused", "def inherited", "Pool.inherited"),
        ("class Base:", "class Base(dict):", "Base"),
        ("LIMIT = 3", "LIMIT = 4", "LIMIT"),
        ("0.5", "0.25", "helper"),
    ],
)
def test_only_a_change_in_what_the_named_code_does_shows(old, new, changed):
    assert SOURCE.count(old) == 1
    before, after = fingerprints_of(SOURCE), fingerprints_of(SOURCE.replace(old, new))
    assert [name for name in NAMES if before[name] != after[name]] == ([changed] if changed else [])


def test_every_python_gives_the_digests_that_were_stored_by_another():
    """Python 3.10 to 3.14 each gave this."""
    assert fingerprint.digest(json.dumps(fingerprints_of(SOURCE)).encode()) == "64ddb36a4f2f1fe7"


@pytest.fixture
def pool_file(tmp_path, monkeypatch):
    """The one file of an SGLang whose fingerprints are stored."""
    (file := tmp_path / "pool.py").write_text(SOURCE)
    stored = {"pool.py": {"file": fingerprint.digest(file.read_bytes()), "names": fingerprints_of(SOURCE)}}
    (tmp_path / "stored").write_text(json.dumps(stored))
    monkeypatch.setattr(fingerprint, "STORED", tmp_path / "stored")
    monkeypatch.setattr(status, "sglang_folder", lambda: tmp_path)
    return file


@pytest.mark.parametrize(
    "version", ["1.0.2", "1.0.10", "1.0.1.post1", "1.12.0rc1+cu130", "1.1.0.dev20270104+g1a2b3c", "0.0.0.dev0"]
)
def test_a_later_release_or_a_nightly_build_is_judged_by_its_code(version, pool_file):
    pool_file.write_text(SOURCE.replace("not padding", "reworded"))
    assert status.untested(version) is None
    pool_file.write_text(SOURCE.replace("slot > 0", "slot >= 0"))
    assert status.untested(version).endswith("has changed code that fusedpool relies on: pool.py:Pool.free")


@pytest.mark.parametrize("version", ["1.0.0", "1.0", "0.5.9", "2.0.0", "10.0.1", "2.0.0+my.dev", "unknown", None])
def test_an_earlier_release_or_another_major_one_is_refused_whatever_its_code(version, pool_file):
    assert status.untested(version).endswith("is untested (tested: 1.0.1)")


def test_a_file_with_the_tested_bytes_is_not_parsed(pool_file, monkeypatch):
    monkeypatch.setattr(fingerprint, "parse", None)
    assert status.untested("1.0.2") is None


@pytest.mark.parametrize("content", [None, b"def (", b"\0\xff"])
def test_a_file_that_is_gone_or_is_not_python_is_named(pool_file, content):
    pool_file.unlink() if content is None else pool_file.write_bytes(content)
    assert status.untested("1.0.2").endswith("relies on: pool.py")


def test_a_build_whose_source_is_not_found_is_refused(monkeypatch):
    monkeypatch.setattr(status.util, "find_spec", lambda name: None)
    assert status.untested("1.0.2").endswith("its source was not found")


def test_a_reason_names_a_few_changes_and_the_doctor_all(pool_file, monkeypatch):
    monkeypatch.setattr(status, "sglang_version", lambda: "1.0.2")
    pool_file.write_text("")
    assert status.untested("1.0.2").endswith("pool.py:Pool.size and 4 more, which `fusedpool doctor` lists")
    assert status.describe().endswith("pool.py:Pool.free, pool.py:helper, so the plugin steps aside")


def test_what_the_plugin_imports_subclasses_hooks_and_reads_is_found_in_its_source(tmp_path, monkeypatch):
    files = {
        "sglang/srt/pools/__init__.py": "from .pool import helper",
        "sglang/srt/pools/pool.py": SOURCE,
        "sglang/srt/band.py": "from sglang.srt.pools.pool import Base\nclass Band(Base): ...\nclass Other: ...",
        "plugin/hooks.py": (
            "from sglang.srt.pools import helper\nfrom sglang.srt import band\n"
            "class Ours(band.Band): ...\n"
            "def free(original, pool): return pool.held + pool.inherited()\n"
            "HOOKS = [('pools.pool.Pool', free)]"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(relied_on, "HANDED", [])
    monkeypatch.setattr(relied_on, "ASSUMED", {"a reason": "pools.pool.LIMIT"})
    found = relied_on.derive(tmp_path / "sglang", tmp_path / "plugin")
    assert {file: list(entry["names"]) for file, entry in found.items()} == {
        "srt/band.py": ["Band"],
        "srt/pools/pool.py": ["Base", "LIMIT", "Pool.free", "Pool.held", "Pool.inherited", "helper"],
    }
    monkeypatch.setattr(relied_on, "ASSUMED", {"a reason": "pools.pool.Pool.misspelt"})
    with pytest.raises(AssertionError, match="misspelt is not there"):
        relied_on.derive(tmp_path / "sglang", tmp_path / "plugin")
