"""A program whose processes end in each way that a server's do. Each calls `fits` with a size of its own."""

import multiprocessing
import os
import signal
import threading

from fusedpool import PagePool
from fusedpool.profiles import recorder

SIZES = {"returns": 1, "terminated": 2, "killed": 3, "thread": 4, "parent": 5, "missed": 6}


def work(ending):
    if ending == "killed":
        recorder.PART_SECONDS = 0
    PagePool(8).fits(SIZES[ending])
    if ending in ("terminated", "killed"):
        os.kill(os.getpid(), signal.SIGTERM if ending == "terminated" else signal.SIGKILL)


def work_on_a_thread(name):
    thread = threading.Thread(target=work, args=(name,))
    thread.start()
    thread.join()


if __name__ == "__main__":
    # The first worker is forked before any recording has begun, and the others from a parent that is recording.
    for ending, status in [("returns", 0), ("terminated", -signal.SIGTERM), ("killed", -signal.SIGKILL)]:
        worker = multiprocessing.get_context("fork").Process(target=work, args=(ending,))
        worker.start()
        worker.join()
        assert worker.exitcode == status
        if ending == "returns":
            work_on_a_thread("thread")  # which begins a part, and must write it as it ends
            work("parent")
    work_on_a_thread("missed")  # while the main thread is the one recorded
