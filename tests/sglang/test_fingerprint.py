"""What a fingerprint sees and what it overlooks, and the verdict that follows. None of this needs SGLang."""

import json

import pytest

from fusedpool.sglang.startup import fingerprint, status
from fusedpool.sglang.startup.catalog import FEATURES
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
NAMES = ["LIMIT", "Base", "Pool.size", "Pool.name", "Pool.free", "Pool.inherited", "helper"]


def fingerprints_of(source):
    return {name: fingerprint.fingerprint_of(fingerprint.parse(source.encode()), name) for name in NAMES}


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


@pytest.mark.parametrize(
    ("old", "new", "shows"), [("slot > 0", "slot", True), ("owned=", "mine=", True), ("one", "two", False)]
)
def test_a_fingerprint_of_a_functions_beginning_overlooks_the_rest(old, new, shows):
    modules = (fingerprint.parse(source.encode()) for source in (SOURCE, SOURCE.replace(old, new)))
    assert len({fingerprint.fingerprint_of(module, "Pool.free[:1]") for module in modules}) == 1 + shows


def test_every_python_gives_the_digests_that_were_stored_by_another():
    """Python 3.10 to 3.14 each gave this."""
    assert fingerprint.digest(json.dumps(fingerprints_of(SOURCE)).encode()) == "a9936a9471d632f7"


@pytest.mark.parametrize(
    ("name", "old", "new", "callable_", "hookable"),
    [
        ("Pool.free", "slot > 0", "slot >= 0", True, True),
        ("Pool.free", "owned=False", "owned=True", True, True),
        ("Pool.free", "*, owned=False", "now=0, *, owned=False, later=None", True, False),
        ("Pool.free", "*, owned=False", "now, *, owned=False", False, False),
        ("Pool.free", "*, owned=False", "*, owned=False, later", False, False),
        ("Pool.free", "owned=False", "owned", False, False),
        ("Pool.free", "owned=False", "mine=False", False, False),
        ("Pool.free", "self, slots: list", "self, now=0, slots=()", False, False),
        ("Pool.free", "    def free", "    @property\n    def free", False, False),
        ("Pool.free", "def free", "def release", False, False),
        ("Base.inherited", "inherited(self)", "inherited(self, *, now=0)", True, False),
        ("Pool.held", "[], 0", "[], 1", True, True),
        ("Pool.held", "self.held", "self.taken", False, False),
        ("Pool.size", "size: int = 0", "@property\n    def size(self): return 0", True, True),
    ],
)
def test_a_signature_fits_while_the_old_calls_do_and_a_hooked_one_only_unchanged(name, old, new, callable_, hookable):
    sources = SOURCE, SOURCE.replace(old, new)
    before, after = (fingerprint.signature_of(fingerprint.parse(source.encode()), name) for source in sources)
    assert fingerprint.still_fits(before, after) == callable_
    assert fingerprint.still_fits(fingerprint.EXACT + before, after) == hookable


@pytest.fixture
def pool_file(tmp_path, monkeypatch):
    """The one file of an SGLang 1.0.2. The pools rely on all of it, and the fused step on a name in window servers."""
    (file := tmp_path / "pool.py").write_text(SOURCE)
    digests = {f"pool.py:{name}": digest for name, digest in fingerprints_of(SOURCE).items()}
    records = {name: {"fingerprints": {}, "signatures": {}} for name in (fingerprint.START_UP, *FEATURES)}
    records["pools"]["fingerprints"]["always"] = digests
    records["fused_step"]["fingerprints"]["window static"] = {"pool.py:helper": digests["pool.py:helper"]}
    records[fingerprint.START_UP]["signatures"]["always"] = {"pool.py:Pool.unused": "(self)"}
    stored = {"files": {"pool.py": fingerprint.digest(file.read_bytes())}, "features": records}
    (tmp_path / "stored").write_text(json.dumps(stored))
    monkeypatch.setattr(fingerprint, "STORED", tmp_path / "stored")
    monkeypatch.setattr(status, "sglang_folder", lambda: tmp_path)
    monkeypatch.setattr(status, "sglang_version", lambda: "1.0.2")
    monkeypatch.setattr(status.metadata, "entry_points", lambda **_: ["ours"])
    return file


def rewrite(file, source):
    file.write_text(source)
    fingerprint.compare.cache_clear()


@pytest.mark.parametrize(
    "version", ["1.0.2", "1.0.10", "1.0.1.post1", "1.12.0rc1+cu130", "1.1.0.dev20270104+g1a2b3c", "0.0.0.dev0"]
)
def test_a_later_release_or_a_nightly_build_is_judged_by_its_code(version, pool_file, monkeypatch):
    pool_file.write_text(SOURCE.replace("slot > 0", "slot >= 0"))
    monkeypatch.setattr(status, "sglang_version", lambda: version)
    assert status.not_loaded() is None
    rewrite(pool_file, SOURCE.replace("unused(self)", "unused(self, now)"))
    assert status.not_loaded().endswith("has changed code that it relies on: pool.py:Pool.unused")


def test_a_change_counts_only_for_the_features_and_the_servers_that_rely_on_it(pool_file):
    pool_file.write_text(SOURCE.replace("0.5", "0.25"))
    changed = {
        traits: [name for name in FEATURES if status.objection(name, frozenset(traits.split()))]
        for traits in ("window", "static", "static window mamba")
    }
    assert changed == {"window": ["pools"], "static": ["pools"], "static window mamba": ["pools", "fused_step"]}


@pytest.mark.parametrize("version", ["1.0.0", "1.0", "0.5.9", "2.0.0", "10.0.1", "2.0.0+my.dev", "unknown", None])
def test_an_earlier_release_or_another_major_one_is_refused_whatever_its_code(version, pool_file):
    assert status.untested(version).endswith("is untested (tested: 1.0.1)")


def test_a_file_with_the_tested_bytes_is_not_parsed(pool_file, monkeypatch):
    monkeypatch.setattr(fingerprint, "parse", None)
    assert status.objection("pools", frozenset()) is None


def test_an_edited_file_is_parsed_once_for_all_features(pool_file, monkeypatch):
    pool_file.write_text(SOURCE.replace("0.5", "0.25"))
    parsed, parse = [], fingerprint.parse
    monkeypatch.setattr(fingerprint, "parse", lambda source: parsed.append(source) or parse(source))
    assert status.describe_features()["pools"] and len(parsed) == 1


@pytest.mark.parametrize("content", [None, b"def (", b"\0\xff"])
def test_a_file_that_is_gone_or_is_not_python_is_named(pool_file, content):
    pool_file.unlink() if content is None else pool_file.write_bytes(content)
    assert status.not_loaded().endswith("relies on: pool.py:Pool.unused")


def test_a_build_whose_source_is_not_found_is_refused(monkeypatch):
    monkeypatch.setattr(status.util, "find_spec", lambda name: None)
    assert status.untested("1.0.2").endswith("its source was not found")


def test_the_doctor_names_every_change(pool_file, monkeypatch):
    pool_file.write_text("class Pool:\n def unused(self): ...")
    features = status.describe_features()
    assert features["pools"].endswith("pool.py:Pool.size, pool.py:helper")
    rewrite(pool_file, SOURCE.replace("0.5", "0.25"))
    monkeypatch.setattr(status, "with_dependents", lambda off, used: off)
    assert status.describe_features()["fused_step"].startswith("in some servers, SGLang 1.0.2 has changed")
    assert (features["admission"], features["state_slots"]) == (None, "it needs pools, which is off")


def test_what_a_feature_lists_imports_overrides_hooks_and_reads_is_found(tmp_path, monkeypatch):
    files = {
        "sglang/srt/pools/__init__.py": "from .pool import helper",
        "sglang/srt/pools/pool.py": SOURCE,
        "sglang/srt/band.py": "class Band:\n def cut(self, at): ...\n def join(self): ...\nclass Other: ...",
        "plugin/features/one/relies_on.toml": '[window]\nwhy = "pools.pool.LIMIT pools.pool.Pool.inherited"',
        "plugin/features/one/hooks.py": (
            "from sglang.srt.pools import helper\nfrom sglang.srt.band import Band\n"
            "from fusedpool.sglang.shared import read\n"
            "class Ours(Band):\n def cut(self, at): ...\n"
            "def free(original, pool, *args, **kwargs): return pool.inherited(), other.size\n"
            "HOOKS = hooks_on('pools.pool.Pool', free)"
        ),
        "plugin/shared.py": "def read(batch): return batch._pool.held",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(relied_on, "HANDED", "pools.pool.Pool mamba pool")
    found = relied_on.derive(tmp_path / "sglang", tmp_path / "plugin")["features"]["one"]
    names = {
        trait: {place.split(":")[1]: sign for place, sign in each.items()}
        for trait, each in found["signatures"].items()
    }
    assert names == {
        "always": {"Band": "class", "Band.cut": "=(self at)", "Pool": "class", "helper": "()"}
        | {"Pool.free": "(self slots * owned=)"},
        "mamba": {"Base.inherited": "(self)", "Pool.held": "attribute"},
    }
    listed = [place.split(":")[1] for place in found["fingerprints"]["window"]]
    assert listed == ["Base.inherited", "LIMIT", "Pool.inherited"]
    (tmp_path / "plugin/features/one/relies_on.toml").write_text('[always]\nwhy = "pools.pool.Pool.misspelt"')
    with pytest.raises(AssertionError, match="misspelt is not there"):
        relied_on.derive(tmp_path / "sglang", tmp_path / "plugin")
