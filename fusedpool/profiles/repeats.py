"""Keeps a run from counting twice when it was saved twice: merged, converted, unzipped or copied."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fusedpool.profiles.timeline import Event, Timeline

_Keys = NDArray[np.int64]


class Repeats:
    """Finds repeated timelines by their content, since a copy may have any name.

    A timeline repeats another if either has all the other's events.
    A few events in common prove nothing: ranks run in step, and older traces count whole microseconds.
    """

    def __init__(self) -> None:
        self._seen: list[tuple[Path, _Keys]] = []

    def drop(self, path: Path, timeline: Timeline) -> Path | None:
        """Take out what has been counted already. Gives the file that it came from, if there is any."""
        keys = np.unique(np.fromiter(map(_key, timeline.events()), np.int64))
        if not keys.size:
            return None
        earlier = [(source, seen) for source, seen in self._seen if source != path and _one_holds_other(keys, seen)]
        self._seen.append((path, keys))
        if not earlier:
            return None
        counted = set(np.concatenate([seen for _, seen in earlier]).tolist())
        timeline.keep(lambda event: _key(event) not in counted)
        if not timeline.events():
            timeline.warnings.clear()  # The other file has filled or reported this copy's gaps.
        return earlier[0][0]


def _key(event: Event) -> int:
    """An event's identity, less what formats disagree on: names, sizes, and a start's last digits."""
    return hash((event.start / 1000, event.end - event.start, getattr(event, "thread", 0), getattr(event, "link", 0)))


def _one_holds_other(first: _Keys, second: _Keys) -> bool:
    few, many = sorted((first, second), key=len)
    # Nearly every pair differs at its first key.
    return all((many.take(many.searchsorted(part), mode="clip") == part).all() for part in (few[:1], few))
