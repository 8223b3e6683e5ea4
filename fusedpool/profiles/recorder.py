"""Runs `torch.profiler` inside each process that `profile run --tool torch` starts, while it is calling pools."""

import atexit
import os
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from fusedpool.profiles.parts import Marker

FOLDER_VARIABLE = "_FUSEDPOOL_TRACE_FOLDER"
# torch keeps a trace in memory until it is stopped, so write in parts.
PART_SECONDS = 10.0
# An idle scheduler calls no pool, but its loop opens ranges that would fill memory. So pause after this long.
IDLE_SECONDS = 2.0
_WATCH_SECONDS = 0.25
_WAKE = signal.SIGURG  # Hardly any program uses it, and with no handler it does nothing.


class _ThreadLife:
    """Kept in a thread's local storage, so that the thread drops it as it ends."""


class Recorder:
    """Records one thread at a time, which also starts and stops each part.

    torch can record all threads, but stopping that races with the operators that the others are running. To end a
    part between pool calls, a watcher interrupts the recorded thread with a signal, which only the main one can take.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._profiler: torch.autograd.profiler.profile | None = None
        self._marker: Marker | None = None
        self._due = self._last_call = 0.0
        self._owner: int | None = None
        self._local = threading.local()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        if self._marker:
            self._marker.close()  # the parent's, whose lock must end with the parent
        self._marker = None
        self._lock = threading.RLock()
        self._num_open = self._num_parts = 0
        self._adopted = self._finished = self._missed = self._watched = False

    def hold(self, name: str, size: int | None) -> Callable[[], None]:
        """A sink: makes sure that a part is being recorded, and keeps it open until the range ends."""
        with self._lock:
            self._last_call = time.monotonic()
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
        self._last_call = time.monotonic()
        self._num_open -= 1
        if not self._num_open and self._last_call >= self._due and not _capturing_graph():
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

    def _listen(self) -> bool:
        """Take the signals that the program leaves alone. False if this thread cannot be woken."""
        if threading.current_thread() is not threading.main_thread():
            return False
        for number, handler in ((signal.SIGTERM, self._terminate), (_WAKE, self._wake)):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, handler)
        return signal.getsignal(_WAKE) == self._wake

    def _start(self) -> None:
        if self._finished or torch.autograd.profiler._is_profiler_enabled or _capturing_graph():
            return  # torch runs one profiler at a time, and the program's own comes first.
        # This is what `torch.profiler` wraps. That would import Inductor, and hold this pool call up for seconds.
        profiler = torch.autograd.profiler.profile(
            use_device="cuda" if torch.cuda.is_available() else None,
            use_kineto=True,
            record_shapes=True,  # torch writes a range's size only along with shapes.
        )
        self._num_parts += 1
        answers = self._listen()
        with _signals_deferred(), self._giving_up_on_error():
            self._marker = Marker(self._path(), answers=answers)
            profiler.__enter__()
            self._profiler, self._owner = profiler, threading.get_ident()
            self._last_call = time.monotonic()
            self._due = self._last_call + PART_SECONDS
            if answers and not self._watched:
                self._watched = True
                threading.Thread(target=self._watch, name="fusedpool-recorder", daemon=True).start()
        if not hasattr(self._local, "life"):
            self._local.life = _ThreadLife()
            weakref.finalize(self._local.life, self._hand_over).atexit = False

    def _write(self) -> None:
        with _signals_deferred(), self._giving_up_on_error():
            profiler, self._profiler = self._profiler, None
            if profiler is None or self._marker is None:
                return
            unfinished = self._path().with_suffix(".unfinished")
            profiler.__exit__(None, None, None)
            profiler.export_chrome_trace(str(unfinished))
            unfinished.replace(self._path())
            self._marker.remove()
            self._marker = None

    def _path(self) -> Path:
        return self._folder / f"torch-{os.getpid()}-{self._num_parts}.json"

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # A full disk must not fail a pool call.
            self._finished = True
            if self._marker:
                self._marker.close()  # so that nobody waits for this part
            warnings.warn(f"profiling has stopped, since {self._path()} could not be written: {error}", stacklevel=1)

    def _should_pause(self) -> bool:
        marker = self._marker
        return marker is not None and (time.monotonic() - self._last_call >= IDLE_SECONDS or marker.is_asked())

    def _watch(self) -> None:
        main = threading.main_thread().ident
        while main and not self._finished:
            time.sleep(_WATCH_SECONDS)
            if self._owner == main and self._should_pause():
                self._due = 0.0  # for a thread that the signal finds inside a range
                signal.pthread_kill(main, _WAKE)

    def _wake(self, number: int, frame: FrameType | None) -> None:
        """Write the part, and pause until the next pool call. Inside a range or a capture, the watcher tries again."""
        if not self._num_open and self._should_pause() and not _capturing_graph():
            self._hand_over()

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


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold signals until the block ends. Ctrl-C would otherwise lose the part that is being written."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, _WAKE) if on_main else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, None)


def _capturing_graph() -> bool:
    """Whether a graph is being captured. Stopping a profiler waits for the device, which a capture forbids."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
