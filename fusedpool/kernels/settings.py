"""How each operation is launched, by the size of the call."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusedpool.kernels.layout import ONE_BLOCK


@dataclass(frozen=True)
class Setting:
    """One way to launch one kernel."""

    variant: str  # "cpu", "triton", "cuda" or "hip"
    block: int = 256  # items that a block takes at once; a power of two
    threads: int = 256  # per block. The C++ has one per item, whatever this says.
    spread: bool = False  # many blocks and one launch per phase, instead of one block and one launch


@dataclass(frozen=True)
class Bucket:
    """The setting for calls of up to `max_work` items that no smaller bucket takes."""

    max_work: int
    setting: Setting


Tuning: TypeAlias = Mapping[str, Sequence[Bucket]]  # by operation, smallest bucket first

ANY_WORK = sys.maxsize
# Reasoned, not measured: one block passes over this many items 16 times, which should cost about two more launches.
DEFAULT_SPREAD_ABOVE = 4096


def default_buckets(variant: str, phases: int) -> tuple[Bucket, ...]:
    single = Setting(variant)
    if variant == "cpu" or phases == ONE_BLOCK:
        return (Bucket(ANY_WORK, single),)
    spread = Bucket(ANY_WORK, replace(single, spread=True))
    return (spread,) if phases == 1 else (Bucket(DEFAULT_SPREAD_ABOVE, single), spread)
