"""Runs `torch.profiler` inside each process that `profile run --tool torch` starts, from its first pool call on."""

import atexit
import os
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch

FOLDER_VARIABLE = "_FUSEDPOOL_TRACE_FOLDER"
# torch keeps a trace in memory until it is stopped, and servers end their workers with SIGKILL. So write in parts.
PART_SECONDS = 10.0


class _ThreadLife:
    """Kept in a thread's local storage, so that the thread drops it as it ends."""


class Recorder:
    """Records one thread at a time, which also starts and stops each part.

    torch can record all threads, but stopping that races with the operators that the others are running.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._profiler: torch.autograd.profiler.profile | None = None
        self._due = 0.0
        self._owner: int | None = None
        self._local = threading.local()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._num_open = self._num_parts = 0
        self._adopted = self._finished = self._missed = False

    def hold(self, name: str, size: int | None) -> Callable[[], None]:
        """A sink: makes sure that a part is being recorded, and keeps it open until the range ends."""
        with self._lock:
            if not self._adopted:
                self._adopt()
            if self._profiler is None:
                self._start()
            if not self._is_owner():
                return self._note_miss
            self._num_open += 1
        return self._release

    def _note_miss(self) -> None:
        if self._profiler and not self._missed:
            self._missed = True
            warnings.warn(
                "the torch tool records one thread of a process, and misses pool calls on others", stacklevel=1
            )

    def _release(self) -> None:
        self._num_open -= 1
        if not self._num_open and time.monotonic() >= self._due and not _capturing_graph():
            with self._lock:
                self._write()
                self._start()

    def _is_owner(self) -> bool:
        return self._adopted and self._profiler is not None and self._owner == threading.get_ident()

    def _adopt(self) -> None:
        """Arrange for this process to write its last part, however it ends."""
        from multiprocessing.util import Finalize

        self._adopted = True
        if self._profiler and self._is_owner():  # A fork's copy of the parent's, whose events the parent writes.
            self._profiler.__exit__(None, None, None)
        self._profiler = None
        atexit.register(self._finish)
        Finalize(None, self._finish, exitpriority=0)  # Forked workers skip `atexit`.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)

    def _start(self) -> None:
        if self._finished or torch.autograd.profiler._is_profiler_enabled or _capturing_graph():
            return  # torch runs one profiler at a time, and the program's own comes first.
        # This is what `torch.profiler` wraps. That would import Inductor, and hold this pool call up for seconds.
        profiler = torch.autograd.profiler.profile(
            use_device="cuda" if torch.cuda.is_available() else None,
            use_kineto=True,
            record_shapes=True,  # torch writes a range's size only along with shapes.
        )
        profiler.__enter__()
        self._profiler, self._due = profiler, time.monotonic() + PART_SECONDS
        self._owner = threading.get_ident()
        if not hasattr(self._local, "life"):
            self._local.life = _ThreadLife()
            weakref.finalize(self._local.life, self._hand_over).atexit = False

    def _write(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        self._num_parts += 1
        path = self._folder / f"torch-{os.getpid()}-{self._num_parts}.json"
        unfinished = path.with_suffix(".unfinished")
        try:
            profiler.__exit__(None, None, None)
            profiler.export_chrome_trace(str(unfinished))
            unfinished.replace(path)
        except (OSError, RuntimeError) as error:  # A full disk must not fail the pool call that this follows.
            self._finished = True
            warnings.warn(f"profiling has stopped, since {path} could not be written: {error}", stacklevel=1)

    def _hand_over(self) -> None:
        if self._is_owner():
            with self._lock:
                self._write()

    def _finish(self) -> None:
        self._finished = True
        self._hand_over()

    def _terminate(self, number: int, frame: FrameType | None) -> None:
        self._finish()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _capturing_graph() -> bool:
    """Stopping a profiler waits for the device, which a CUDA graph capture forbids."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
