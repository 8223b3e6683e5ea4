"""Finds how far a prompt begins like an earlier one, from the keys of its prefixes."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

_REMEMBERED = 1 << 14

Keys = Sequence[Hashable]  # One for each whole block of a prompt. A key names its block and all the tokens before.


@dataclass(slots=True)
class Beginning:
    """A prefix of 1, 2, 4... blocks."""

    keys: Keys  # of the last prompt that began with it
    sightings: int = 1


class Beginnings:
    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, Beginning] = OrderedDict()

    def note(self, keys: Keys) -> tuple[int, Beginning | None]:
        """How many blocks a new prompt has in common with an earlier one, and the longest beginning within those."""
        longest, earlier = None, keys[:0]
        for key in (keys[(1 << power) - 1] for power in range(len(keys).bit_length())):
            if seen := self._seen.pop(key, None):
                longest, earlier = seen, seen.keys
                seen.keys, seen.sightings = keys, seen.sightings + 1
            remember(self._seen, key, seen or Beginning(keys), _REMEMBERED)
        return num_common(keys, earlier), longest


def num_common(keys: Keys, others: Keys) -> int:
    """How many blocks two prompts begin with alike."""
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda block: keys[block] != others[block])


def remember(table: OrderedDict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    """Add an entry, and forget the oldest beyond `most`."""
    table[key] = value
    if len(table) > most:
        table.popitem(last=False)
