"""Bills a scheduler thread's CPU time to accounts, and lets two schedulers take turns."""

import os
from collections.abc import Callable
from pathlib import Path
from time import thread_time_ns
from typing import Any

# The accounts. A step's time is REST plus MEMORY. UNBILLED has the model's, the GPU's and the benchmark's own work.
REST, MEMORY, UNBILLED = range(3)
_TURN, _DONE = b"t", b"d"


class Clock:
    """At any moment, one account is billed for this thread's CPU time."""

    def __init__(self) -> None:
        self.account = REST
        self.reset()

    def reset(self) -> None:
        self.nanoseconds = [0, 0, 0]
        self._since = thread_time_ns()

    def switch(self, account: int) -> int:
        """Bill `account` from now on. Returns the one that was billed until now."""
        now, earlier = thread_time_ns(), self.account
        self.nanoseconds[earlier] += now - self._since
        self.account, self._since = account, now
        return earlier

    def billed(self, account: int, function: Callable[..., Any]) -> Callable[..., Any]:
        switch = self.switch

        def run(*args: Any, **kwargs: Any) -> Any:
            earlier = switch(account)
            try:
                return function(*args, **kwargs)
            finally:
                switch(earlier)

        return run

    def bill(self, account: int, owner: Any, name: str) -> None:
        setattr(owner, name, self.billed(account, getattr(owner, name)))


class Turns:
    """Only one of two processes runs at a time, so that a change in the machine's pace meets both alike."""

    def __init__(self, own: Path, other: Path, *, first: bool) -> None:
        """Waits for the other process, and then for this one's first turn. The paths are named pipes."""
        self._own, self._other, self._alone = os.open(own, os.O_RDWR), os.open(other, os.O_RDWR), False
        self.give_way()
        if not first:
            self._wait()

    def give_way(self) -> None:
        if not self._alone:
            os.write(self._other, _TURN)
            self._wait()

    def leave(self) -> None:
        os.write(self._other, _DONE)
        self._alone = True

    def _wait(self) -> None:
        self._alone = os.read(self._own, 1) == _DONE
