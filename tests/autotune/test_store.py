"""A table stays whole, whatever becomes of its writers."""

import os
import select
import signal
import threading
from dataclasses import replace

import pytest

from fusedpool import PagePool
from fusedpool.autotune import store
from fusedpool.runtime.device import open_device
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.files import read_table
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting

KEY = key_of(open_device("cpu"))
CHOICES = {"cpu": (Bucket(ANY_WORK, Setting("cpu")),)}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_child(work):
    """A fork, which spares importing torch again. The child only writes files."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        work()
        status = 0
    finally:
        os._exit(status)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_writer_killed_half_way_leaves_the_old_table_and_no_lock(tables):
    path = tables.write({"free": CHOICES})

    def die_half_way(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    def write():
        os.fsync = die_half_way
        store.save(path, KEY, {"evict": CHOICES})

    assert exit_code(in_child(write)) == -signal.SIGKILL
    assert set(read_table(path).operations) == {"free"} and PagePool(1).stats().tuning == str(path)
    store.save(path, KEY, {"release": CHOICES})
    assert set(read_table(path).operations) == {"free", "release"}
    assert not path.with_suffix(".draft").exists()


def test_two_writers_at_once_lose_nothing(tables):
    path, (paused, pause), (resumed, resume) = tables.path(), os.pipe(), os.pipe()

    def write_slowly():
        os.fsync = lambda descriptor: (os.write(pause, b"."), select.select([resumed], [], [], 60))
        store.save(path, KEY, {"evict": CHOICES})

    first = in_child(write_slowly)
    assert select.select([paused], [], [], 60)[0]
    second = threading.Thread(target=store.save, args=(path, KEY, {"free": CHOICES}))
    second.start()
    second.join(0.3)  # With no lock, it would be done by now, and be written over.
    os.write(resume, b".")
    second.join()
    assert exit_code(first) == 0
    assert set(read_table(path).operations) == {"evict", "free"}


def test_settings_for_another_key_or_from_a_corrupt_table_are_not_kept(tables):
    path = tables.path()
    path.write_text("{")
    store.save(path, replace(KEY, compiler="older"), {"evict": CHOICES})
    store.save(path, KEY, {"free": CHOICES})
    assert set(read_table(path).operations) == {"free"}


def test_an_outdated_table_keeps_its_other_settings_once_it_is_vetted(tables):
    path = tables.path()
    store.save(path, replace(KEY, compiler="older"), {"evict": CHOICES})
    store.save(path, KEY, {"free": CHOICES}, vetted=read_table(path))
    assert (read_table(path).key, set(read_table(path).operations)) == (KEY, {"evict", "free"})
