"""The file format, and what a pool does with a table that it cannot use."""

import json
import os
import random
import re
import warnings
from pathlib import Path

import pytest

from fusedpool import PagePool, WindowPool
from fusedpool.tuning.files import Key, TunedTable, TunedTableError, format_table, parse_table, read_table
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting
from tests.rig.tables import SHORT, plant

VERSION_1 = Path(__file__).with_name("format-1.json")  # Never rewrite it: it stands for the tables that users have.


def test_a_version_1_table_opens():
    table = read_table(VERSION_1)
    buckets = (Bucket(4096, Setting("cpu")), Bucket(ANY_WORK, Setting("cpu")))
    assert table == TunedTable(
        Key("AMD EPYC", "x86_64+avx2", 2, "gcc 12.2.0", "9bf9df8737bf67cd"), {"free": {"cpu": buckets}}
    )
    assert table.operations["free"]["cpu"][1].speedup == 1.25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_survives_an_editor(encoding):
    assert parse_table(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding)) == read_table(VERSION_1)


def test_names_from_a_later_release_are_ignored():
    document = json.loads(VERSION_1.read_text()) | {"comment": "x"}
    document["operations"]["defragment"] = document["operations"]["free"]["metal"] = 3
    assert parse_table(json.dumps(document).encode()) == read_table(VERSION_1)


def swap(old, new):
    return lambda text: re.sub(old, new, text, count=1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is corrupt: it is empty"),
        (lambda text: text[:-20], "is corrupt: it is not JSON"),
        (lambda text: "[" * 100_000, "is corrupt: it is not JSON"),
        (lambda text: text + " " * (1 << 20), "is corrupt: it is over"),
        (swap('"format": 1', '"format": 2'), "has format 2.*upgrade"),
        (swap('"block": 64', '"block": 7'), r"free.cpu\[0\].block must be one of 64, 128"),
        (swap('"max_work": null', '"max_work": 9'), "must rise, and end in null"),
        (swap('"variant": "cpu"', '"variant": "hip"'), "another variant"),
        (swap('"device": "', '"device": "other '), "is stale: it is for device"),
        (swap('"architecture": "', '"architecture": "z'), "is stale: it is for architecture"),
        (swap('"multiprocessors": ', '"multiprocessors": 1'), "is stale: it is for multiprocessors"),
    ],
)
def test_a_bad_table_gives_one_warning_with_its_name_and_cause_then_defaults(tables, host_widths, damage, cause):
    path = tables.write({"free": SHORT})
    path.write_text(damage(path.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pools = [PagePool(4), WindowPool(4, 4)]
    (message,) = [str(warning.message) for warning in caught]
    assert str(path) in message and re.search(cause, message) and "\n" not in message
    assert [pool.stats().tuning for pool in pools] == ["default"] * 2


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_not_opened(tables, make):
    make(tables.path())
    with pytest.warns(RuntimeWarning, match="not a regular file"):
        assert PagePool(4).stats().tuning == "default"


@pytest.mark.parametrize(
    ("folder", "cause"), [("table.json", "Not a directory"), ("loop", "Too many levels of symbolic links")]
)
def test_a_folder_that_cannot_be_read_is_no_silent_miss(tmp_path, monkeypatch, folder, cause):
    (tmp_path / "table.json").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("FUSEDPOOL_TUNED_DIR", str(tmp_path / folder))
    with pytest.warns(RuntimeWarning, match=f"{folder}/.* cannot be read: {cause}.* set FUSEDPOOL_TUNED_DIR"):
        assert PagePool(4).stats().tuning == "default"


def test_a_tuned_kernel_that_does_not_load_gives_way_to_the_default(tables, host_widths, monkeypatch):
    tables.write({"free": SHORT})
    plant(monkeypatch, "free", SHORT, lambda kernel: 1 / 0)
    with pytest.warns(RuntimeWarning, match="do not load .division by zero"):
        pool = PagePool(4, 1)
    pool.free(pool.alloc(4))
    assert pool.fits(4) and pool.stats().tuning == "default"


def test_with_no_table_a_pool_neither_warns_nor_writes(tables, recwarn):
    tables.user.rmdir()
    assert PagePool(4).stats().tuning == "default"
    assert not recwarn and not tables.user.exists()


JUNK = [None, True, False, 0, -1, 1, 8, 64, 96, 2**63, 10**400, 1.5, float("nan"), "", "cpu", "auto", "\ud800", [], {}]


def mutate(node, rng):
    """Replace, drop or copy one value somewhere below `node`."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
        mutate(node[key], rng)
    elif rng.random() < 0.2:
        del node[key]
    elif rng.random() < 0.2:
        node[key] = json.loads(json.dumps(node))
    else:
        node[key] = rng.choice(JUNK)


def test_fuzzed_tables_are_refused_in_one_line_or_give_a_sound_pool(tables):
    rng, opened = random.Random(0), 0
    spread = (Bucket(512, Setting("hip", 64, 64)), Bucket(ANY_WORK, Setting("triton", spread=True, waves_per_eu=2), 2))
    path = tables.write({"free": {"cpu": (Bucket(9, SHORT), Bucket(ANY_WORK, Setting("cpu"))), "auto": spread}})
    original = path.read_bytes()
    for trial in range(4000):
        if trial % 2:
            document = json.loads(original)
            mutate(document, rng)
            text = json.dumps(document).encode()
        else:
            at = rng.randrange(len(original))
            text = original[:at] + rng.randbytes(rng.randrange(3)) + original[at + rng.randrange(4) :]
        try:
            table = parse_table(text)
        except TunedTableError as error:
            assert str(error).isprintable()
            continue
        assert parse_table(format_table(table)) == table
        opened += 1
        if opened % 5 == 0:
            path.write_bytes(text)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pool = PagePool(40, 1)
            pool.free(pool.alloc(40))
            assert pool.fits(40)
    assert 200 < opened < 2000
