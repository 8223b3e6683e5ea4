"""Brings all ranks to one decision.

It goes through the process group's key-value store, where a collective would hang on a rank without the plugin.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

PATIENCE = timedelta(minutes=2)  # for the slowest rank to compile its kernels
_READY = "ready"


class Undecided(RuntimeError):
    """This rank said that it was ready and then lost the store. To guess could leave the ranks deadlocked."""


def agree(store: Any, rank: int, world_size: int, reason: str | None, patience: timedelta = PATIENCE) -> str | None:
    """None if every rank is ready, or else one rank's reason. The first verdict written holds for all."""
    key = "fusedpool/verdict"
    if reason is not None:
        proposal = f"{reason} (rank {rank})"
    elif store.add("fusedpool/ready", 1) == world_size:
        proposal = _READY
    else:
        proposal = f"not every rank answered within {patience.total_seconds():g} s; is fusedpool on every node?"
        with suppress(RuntimeError):  # a timeout
            store.wait([key], patience)
    try:
        verdict: str = store.compare_set(key, "", proposal).decode()
    except Exception as error:
        if reason is not None:
            raise
        raise Undecided(f"fusedpool could not learn whether the other ranks use it: {error}") from error
    return None if verdict == _READY else verdict
