"""Turns winners at a few sizes into settings for every size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting, setting_for

NEIGHBOURS = 16  # Two sizes within this ratio share the range between them.
_REACH = 2  # Otherwise a measurement speaks for sizes within this ratio, and the defaults hold beyond.
_SMALL, _LARGE = 64, 16_384  # Below _SMALL only the launch counts. Above _LARGE, time grows with size.

Winner = tuple[Setting, float | None]  # and its speed-up over the default, if it is not the default


def make_buckets(winners: Mapping[int, Winner], defaults: Sequence[Bucket]) -> tuple[Bucket, ...]:
    """Each winner takes the sizes near the one that it won at, and `defaults` fill the gaps."""
    sizes = sorted(winners)
    buckets: list[Bucket] = []

    def add(max_work: int, setting: Setting, speedup: float | None) -> None:
        if buckets and max_work <= buckets[-1].max_work:
            return
        if buckets and buckets[-1].setting == setting:
            speedup = min(filter(None, (speedup, buckets.pop().speedup)), default=None)
        buckets.append(Bucket(max_work, setting, speedup))

    def add_defaults(max_work: int) -> None:
        for bucket in defaults:
            add(min(bucket.max_work, max_work), bucket.setting, None)

    for before, size, after in zip([0, *sizes], sizes, [*sizes[1:], ANY_WORK], strict=False):
        setting, speedup = winners[size]
        gap_below = size > (before * NEIGHBOURS if before else _SMALL)
        if gap_below:
            add_defaults(size // _REACH)
        # A winner that does not spread must not get unbounded work, unless the default does not spread either.
        scales = setting.spread or not setting_for(defaults, ANY_WORK).spread
        if after <= size * NEIGHBOURS:
            add(math.isqrt(size * after), setting, speedup)
        elif after == ANY_WORK and size >= _LARGE and scales:
            add(ANY_WORK, setting, speedup)
        else:
            add(size * _REACH, setting, speedup)
    add_defaults(ANY_WORK)
    return tuple(buckets)


class Change(NamedTuple):
    """Calls of `min_work` to `max_work` items have another setting than before."""

    operation: str
    min_work: int
    max_work: int | None  # None for any size
    was: Setting
    now: Setting
    speedup: float | None  # over the default, if `now` is not that


def changes_between(old: Sequence[Bucket], new: Sequence[Bucket], operation: str) -> Iterator[Change]:
    for below, bound in pairwise(sorted({0, *(bucket.max_work for bucket in (*old, *new))})):
        was, now = setting_for(old, bound), next(bucket for bucket in new if bound <= bucket.max_work)
        if was != now.setting:
            yield Change(operation, below + 1, None if bound == ANY_WORK else bound, was, now.setting, now.speedup)
