"""Brings all ranks to one set of features: a feature that is off on any rank is off on all.

It goes through the process group's key-value store, where a collective would hang on a rank without the plugin.
"""

import itertools
import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fusedpool.sglang.startup.catalog import FEATURES

PATIENCE = timedelta(minutes=2)  # for the slowest rank to compile its kernels
Reasons = dict[str, str]  # why each feature is off
_rounds = itertools.count()  # so that each vote has a verdict of its own


class Undecided(RuntimeError):
    """This rank has voted and then lost the store. To guess the verdict could leave the ranks deadlocked."""


def ask_other_ranks(off: Reasons, *, all_off: bool) -> Reasons:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return off
    shared = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"fusedpool/{next(_rounds)}", shared)  # type: ignore[attr-defined]
    if all_off:
        off = dict.fromkeys(FEATURES, next(iter(off.values()))) | off
    return agree(store, dist.get_rank(), dist.get_world_size(), off)


def agree(store: Any, rank: int, world_size: int, off: Reasons, patience: timedelta = PATIENCE) -> Reasons:
    """The features that are off on any rank. The first verdict that is written holds for all."""
    ballot = {name: f"{reason} (rank {rank})" for name, reason in off.items()}
    if ballot.keys() >= FEATURES.keys():  # No other ballot could change the verdict.
        return _settle(store, ballot)
    store.set(f"ballot/{rank}", json.dumps(ballot))
    is_last = store.add("voters", 1) == world_size
    try:
        if is_last:
            ballots = [json.loads(store.get(f"ballot/{voter}")) for voter in reversed(range(world_size))]
            return _settle(store, {name: reason for each in ballots for name, reason in each.items()})
        with suppress(RuntimeError):  # a timeout
            store.wait(["verdict"], patience)
        silence = f"not every rank answered within {patience.total_seconds():g} s; is fusedpool on every node?"
        return _settle(store, dict.fromkeys(FEATURES, silence))
    except Exception as error:
        raise Undecided(f"fusedpool could not learn which features the other ranks use: {error}") from error


def _settle(store: Any, proposal: Reasons) -> Reasons:
    verdict: Reasons = json.loads(store.compare_set("verdict", "", json.dumps(proposal)))
    return verdict
