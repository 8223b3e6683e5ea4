"""Keeps a run from counting twice when it was saved twice: merged, converted, unzipped or copied."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fusedpool.profiles.timeline import Event

_Keys = NDArray[np.int64]


class Repeats:
    """Finds repeated timelines by their content, since a copy may have any name.

    A timeline repeats another if either has all the other's events.
    A few events in common prove nothing: ranks run in step, and older traces count whole microseconds.
    """

    def __init__(self) -> None:
        self.originals: dict[Path, Path] = {}  # of the files that repeat others
        self._seen: list[tuple[Path, _Keys]] = []

    def not_yet_counted(self, path: Path, timeline: list[Event]) -> list[Event]:
        keys = np.unique([_key(event) for event in timeline])
        counted: set[int] = set()
        for source, seen in self._seen:
            if source != path and _one_holds_other(keys, seen):
                self.originals.setdefault(path, source)
                counted.update(seen.tolist())
        self._seen.append((path, keys))
        return [event for event in timeline if _key(event) not in counted]


def _key(event: Event) -> int:
    """An event's identity, less what formats disagree on: names, sizes, and a start's last digits."""
    return hash((event.start / 1000, event.duration, event.thread, event.link))


def _one_holds_other(first: _Keys, second: _Keys) -> bool:
    few, many = sorted((first, second), key=len)
    # Nearly every pair differs at its first key.
    return all((many.take(many.searchsorted(part), mode="clip") == part).all() for part in (few[:1], few))
