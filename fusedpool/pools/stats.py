"""What `stats()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RingStats:
    """One ring of ids, in pages, state slots or blocks."""

    name: str
    capacity: int
    available: int  # the ledger's lower bound


@dataclass(frozen=True, kw_only=True)
class PoolStats:
    """The host's view of a pool. Counts run from its construction."""

    backend: str
    tuning: str  # "default", or the tuned table in use
    device: str
    rings: tuple[RingStats, ...]
    steps: int  # calls of tick()
    launches: int
    uploads: int  # copies of host arguments to a GPU
    host_syncs: int  # waits for the device, other than for a read that is two ticks old
    faults: int  # that the host has read
    bookkeeping_bytes: int  # device memory, without a window mapping or a unified buffer
