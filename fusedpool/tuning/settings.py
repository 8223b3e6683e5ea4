"""How each operation is launched, by the size of the call."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fusedpool.kernels.ops import NEVER_SPREAD, OPERATIONS, STATELESS


@dataclass(frozen=True)
class Setting:
    """One way to launch one kernel."""

    variant: str  # "triton", "cuda" or "hip"; or "cpu" or "reference", which have no other setting
    block: int = 256  # items that a block takes at once; a power of two
    threads: int = 256  # per block. The C++ has one per item, whatever this says.
    spread: bool = False  # many blocks and one launch per phase, instead of one block and one launch
    waves_per_eu: int = 0  # Triton on AMD: the occupancy that registers are budgeted for; 0 leaves it to the compiler

    @property
    def build(self) -> "Setting":
        """The part of the setting that the compiler sees. Spreading needs no kernel of its own."""
        return replace(self, spread=False)

    def __str__(self) -> str:
        if self.variant == "cpu":
            return "cpu"
        text = f"{self.variant} {self.block}"
        if self.variant == "triton" and self.threads != self.block:
            text += f" on {self.threads} threads"
        if self.waves_per_eu:
            text += f", waves/EU {self.waves_per_eu}"
        return f"{text}, spread" if self.spread else text


@dataclass(frozen=True)
class Bucket:
    """The setting for calls of up to `max_work` items that no smaller bucket takes."""

    max_work: int
    setting: Setting
    speedup: float | None = field(default=None, compare=False)  # over the default, where a tuner measured one


ANY_WORK = sys.maxsize
# One block passes over this many items 16 times. On an H100 or H200, many blocks win from one to three times as many.
DEFAULT_SPREAD_ABOVE = 4096


def may_spread(operation: str) -> bool:
    """A step's kernel is always one block. To spread a step is to launch its frees first, as calls of their own."""
    return operation == "step" or OPERATIONS[operation].phases != NEVER_SPREAD


def default_buckets(variant: str, operation: str) -> tuple[Bucket, ...]:
    single, phases = Setting(variant), OPERATIONS[operation].phases
    if variant in ("cpu", "reference") or phases == NEVER_SPREAD:
        return (Bucket(ANY_WORK, single),)
    spread = Bucket(ANY_WORK, replace(single, spread=True))
    return (spread,) if phases == STATELESS else (Bucket(DEFAULT_SPREAD_ABOVE, single), spread)


def setting_for(buckets: Sequence[Bucket], work: int) -> Setting:
    return next(bucket.setting for bucket in buckets if work <= bucket.max_work)
