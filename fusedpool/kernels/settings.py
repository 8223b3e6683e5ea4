"""How each operation is launched, by the size of the call."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusedpool.kernels.layout import ONE_BLOCK, PHASES


@dataclass(frozen=True)
class Setting:
    """One way to launch one kernel."""

    variant: str  # "cpu", "triton", "cuda" or "hip"
    block: int = 256  # items that a block takes at once; a power of two
    threads: int = 256  # per block. The C++ has one per item, whatever this says.
    spread: bool = False  # many blocks and one launch per phase, instead of one block and one launch
    waves_per_eu: int = 0  # Triton on AMD: the occupancy that registers are budgeted for; 0 leaves it to the compiler
    avx2: bool = False  # cpu: the AVX2 build instead of the baseline one
    stretch: int = 32  # cpu: how many consecutive ids a free tries to take at once; 0 for none

    @property
    def build(self) -> "Setting":
        """What the compiler sees: one kernel serves one block and many."""
        return replace(self, spread=False)

    def __str__(self) -> str:
        if self.variant == "cpu":
            stretch = f", stretch {self.stretch or 'off'}" * (self.stretch != Setting.stretch)
            return f"cpu {'avx2' if self.avx2 else 'baseline'}{stretch}"
        threads = f" on {self.threads} threads" * (self.variant == "triton" and self.threads != self.block)
        waves = f", waves/EU {self.waves_per_eu}" * bool(self.waves_per_eu)
        return f"{self.variant} {self.block}{threads}{waves}{', spread' * self.spread}"


@dataclass(frozen=True)
class Bucket:
    """The setting for calls of up to `max_work` items that no smaller bucket takes."""

    max_work: int
    setting: Setting
    speedup: float | None = field(default=None, compare=False)  # over the default, where a tuner measured one


Tuning: TypeAlias = Mapping[str, Sequence[Bucket]]  # by operation, smallest bucket first

ANY_WORK = sys.maxsize
STRETCHES = (0, 8, 32, 128)  # those that csrc/skim.h is built for
# Reasoned, not measured: one block passes over this many items 16 times, which should cost about two more launches.
DEFAULT_SPREAD_ABOVE = 4096


def default_buckets(variant: str, phases: int) -> tuple[Bucket, ...]:
    single = Setting(variant)
    if variant == "cpu" or phases == ONE_BLOCK:
        return (Bucket(ANY_WORK, single),)
    spread = Bucket(ANY_WORK, replace(single, spread=True))
    return (spread,) if phases == 1 else (Bucket(DEFAULT_SPREAD_ABOVE, single), spread)


def default_tuning(variant: str, operations: Iterable[str]) -> Tuning:
    return {operation: default_buckets(variant, PHASES[operation]) for operation in operations}


def setting_for(buckets: Sequence[Bucket], work: int) -> Setting:
    return next(bucket.setting for bucket in buckets if work <= bucket.max_work)
