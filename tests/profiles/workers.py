"""A program whose processes end in each way that a server's do. Each calls `fits` with a size of its own."""

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch

from fusedpool import PagePool
from fusedpool.profiles import parts, ranges, recorder

RECORDED = [
    *("returns", "thread", "parent", "terminated", "crashes_after_a_part", "crashes_when_idle", "wakes"),
    *("interrupted_while_writing", "killed_asleep", "killed_in_a_range"),
]
SIZES = {name: size for size, name in enumerate([*RECORDED, "missed", "crashes", "deaf"], 1)}
FORK = multiprocessing.get_context("fork")


def work(name):
    PagePool(16).fits(SIZES[name])


def crash():
    os._exit(9)


def returns():
    work("returns")


def terminated():
    work("terminated")
    os.kill(os.getpid(), signal.SIGTERM)


def crashes():
    work("crashes")
    crash()


def crashes_after_a_part():
    recorder.PART_SECONDS = 0
    work("crashes_after_a_part")
    crash()


def crashes_when_idle():
    recorder.IDLE_SECONDS = 0
    folder = Path(os.environ[recorder.FOLDER_VARIABLE])
    for number, name in enumerate(("crashes_when_idle", "wakes"), 1):
        work(name)
        for _ in range(600):
            if (folder / f"torch-{os.getpid()}-{number}.json").exists():
                break
            time.sleep(0.05)
        assert not torch.autograd.profiler._is_profiler_enabled
    crash()


def interrupted_while_writing():
    export = torch.autograd.profiler.profile.export_chrome_trace

    def interrupt_and_export(*arguments):
        signal.raise_signal(signal.SIGINT)
        export(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.autograd.profiler.profile.export_chrome_trace = interrupt_and_export
    recorder.PART_SECONDS = 0
    try:
        work("interrupted_while_writing")
    except KeyboardInterrupt:
        crash()


def killed_asleep(ready):
    work("killed_asleep")
    ready.set()
    time.sleep(600)


def killed_in_a_range(ready):
    work("killed_in_a_range")
    ready.set()
    while True:
        ranges.within("wait", None, time.sleep, 0.3)


def deaf(ready):
    """Like a rank whose device waits for another that has stopped."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    work("deaf")
    ready.set()
    time.sleep(600)


def run(target, status):
    worker = FORK.Process(target=target)
    worker.start()
    worker.join()
    assert worker.exitcode == status, target


def kill(target):
    ready = FORK.Event()
    worker = FORK.Process(target=target, args=(ready,))
    worker.start()
    ready.wait()
    worker.kill()
    worker.join()


def work_on_a_thread(name):
    thread = threading.Thread(target=work, args=(name,))
    thread.start()
    thread.join()


if __name__ == "__main__":
    recorder.IDLE_SECONDS = recorder.PART_SECONDS = 600
    parts.PATIENCE_SECONDS = 30
    # These workers are forked before any recording has begun, and killed by a parent that has called no pool.
    run(returns, 0)
    kill(killed_asleep)
    kill(killed_in_a_range)
    parts.PATIENCE_SECONDS = 0.5
    kill(deaf)

    work_on_a_thread("thread")  # which begins a part, and must write it as it ends
    work("parent")
    run(terminated, -signal.SIGTERM)
    for target in (crashes, crashes_after_a_part, crashes_when_idle, interrupted_while_writing):
        run(target, 9)
    work_on_a_thread("missed")  # while the main thread is the one recorded
