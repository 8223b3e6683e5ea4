"""The host's mirror of a state pool: which entries each row occupies, never their ids.

A row is five bits, so each verb is a pair of tables for `bytes.translate`: the row's next bits, and the entries
that it takes or frees.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

WORKING, PING, PONG, PONG_IS_NEWEST, TRACKED = 1, 2, 4, 8, 16
OCCUPIED = WORKING | PING | PONG


class Transition(NamedTuple):
    after: bytes
    changed: bytes

    def moved(self, rows: bytes) -> int:
        """How many slots rows with these bits take or free."""
        return int.from_bytes(rows.translate(self.changed)).bit_count()


def _tabulate(rule: Callable[[int], int]) -> Transition:
    after = bytes(map(rule, range(256)))
    return Transition(after, bytes((row ^ new) & OCCUPIED for row, new in enumerate(after)))


def _newest(row: int) -> int:
    return PONG if row & PONG_IS_NEWEST else PING


ACQUIRE = {
    "eager": _tabulate(lambda row: row | OCCUPIED),
    "lazy": _tabulate(lambda row: row | WORKING | (0 if row & (PING | PONG) else _newest(row))),
}
TRACK = _tabulate(lambda row: row | TRACKED | _newest(row) ^ (PING | PONG))
COMMIT = {
    "eager": _tabulate(lambda row: (row ^ PONG_IS_NEWEST) & ~TRACKED),
    "lazy": _tabulate(lambda row: (row ^ PONG_IS_NEWEST) & ~TRACKED & ~_newest(row)),
}
DONATE = _tabulate(lambda row: row & ~_newest(row))
RELEASE = _tabulate(lambda row: 0)
IS_UNTRACKED = bytes(not row & TRACKED for row in range(256))


def bits_of(slots: npt.NDArray[np.int64], newest: npt.NDArray[np.int32]) -> npt.NDArray[np.uint8]:
    """What the mirror should say of the device's entries, but for TRACKED, which only the host keeps."""
    bits: npt.NDArray[np.uint8] = ((slots >= 0) @ np.array([WORKING, PING, PONG]) + newest * PONG_IS_NEWEST).astype(
        np.uint8
    )
    return bits
