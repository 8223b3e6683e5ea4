"""The idle leak check: holds what the owners claim against what the device has as held, id by id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fusedpool.kernels.layout import KIND_SHIFT, Kind, cdiv
from fusedpool.pools.audit import Array
from fusedpool.pools.base import Core
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.pages import PagePool
from fusedpool.pools.rings import Ring
from fusedpool.pools.state import StatePool
from fusedpool.pools.window import WindowPool
from fusedpool.runtime.checks import describe_vector

_IDS_SHOWN = 16


@dataclass(frozen=True, kw_only=True)
class Balance:
    """One pool's pages or slots, by owner. The other fields add up to `capacity`."""

    capacity: int
    free: int
    cached: int
    running: int
    sessions: int
    other_kinds: int  # blocks of a unified pool that are held as something else


class Owner(NamedTuple):
    ranges: Sequence[tuple[int, int, int]]  # row, start, length
    segments: Sequence[torch.Tensor]
    states: Sequence[torch.Tensor]


class _Tally(NamedTuple):
    ring: Ring
    kinds: tuple[Kind, ...]
    ids: list[torch.Tensor]  # of each owner; those at or below 0 are nothing


def check_balances(
    table: torch.Tensor, pages: PagePool | WindowPool, states: StatePool | None, owners: Sequence[Owner]
) -> dict[str, Balance]:
    """`owners` are the cache, the running requests and the idle sessions."""
    core, view, size = pages._core, pages._view, pages.page_size
    pages.apply_staged()
    core.device.order()
    slots = [_page_starts(table, pages, owner) for owner in owners]
    accounts = {"full": _Tally(view.pages, (view.kind,), [each // size for each in slots])}
    if isinstance(pages, WindowPool) and view.peers:
        peers = [pages.translate(each) // size for each in slots]
        accounts["window"] = _Tally(view.peers, (Kind.WINDOW,), peers)
    if states is not None:
        states.link.order()
        ids = [_state_slots(states, owner) for owner in owners]
        accounts["state"] = _Tally(states._view.pages, (Kind.STATE, Kind.DONATED), ids)

    parts = [
        part for account in accounts.values() for part in (account.ring.counters, account.ring.status, *account.ids)
    ]
    fetched = iter(core.fetch(torch.cat(parts)).split([len(part) for part in parts]))
    balances, faults = {}, []
    for name, account in accounts.items():
        (head, tail), status, *claimed = (next(fetched).numpy() for _ in range(2 + len(owners)))
        claimed = [each[each > 0] for each in claimed]
        held = np.isin(status >> KIND_SHIFT, account.kinds)
        balances[name] = Balance(
            capacity=account.ring.capacity,
            free=int(tail - head),
            cached=len(claimed[0]),
            running=len(claimed[1]),
            sessions=len(claimed[2]),
            other_kinds=int(np.count_nonzero(status >> KIND_SHIFT) - held.sum()),
        )
        if fault := _mismatch(name, balances[name], np.flatnonzero(held), np.concatenate(claimed)):
            faults.append(fault)
    if faults:
        raise PoolFault("; ".join(message for message, _ in faults), "leak", faults[0][1], "check_leaks")
    return balances


def _indices(core: Core, values: Array) -> torch.Tensor:
    if not len(values):
        return core.device.empty(0)
    return core.device.to_tensor(values.astype(np.int64).tobytes()).view(torch.int64)


def _page_starts(table: torch.Tensor, pages: PagePool | WindowPool, owner: Owner) -> torch.Tensor:
    size = pages.page_size
    columns = [np.arange(cdiv(start, size) * size, length, size) for _, start, length in owner.ranges]
    rows = np.repeat([row for row, _, _ in owner.ranges], [len(each) for each in columns] or 0)
    in_table = table[_indices(pages._core, rows), _indices(pages._core, np.concatenate([[], *columns]))].long()
    cached = [describe_vector("each of cached_slots", run, pages.device)[2][::size].long() for run in owner.segments]
    return torch.cat([in_table, *cached])


def _state_slots(states: StatePool, owner: Owner) -> torch.Tensor:
    in_rows = states.slots[_indices(states._core, np.array([row for row, _, _ in owner.ranges]))]
    cached = [describe_vector("each of cached_states", slots, states.device)[2].long() for slots in owner.states]
    return torch.cat([in_rows.flatten(), *cached])


def _mismatch(name: str, balance: Balance, held: Array, claimed: Array) -> tuple[str, int] | None:
    """What is wrong with one pool, and the first id at fault."""
    distinct, counts = np.unique(claimed, return_counts=True)
    findings = {
        "held by no owner": np.setdiff1d(held, distinct),
        "claimed but not held": np.setdiff1d(distinct, held),
        "claimed twice": distinct[counts > 1],
    }
    found = [(what, ids) for what, ids in findings.items() if len(ids)]
    terms = {
        "free": balance.free,
        "cached": balance.cached,
        "running": balance.running,
        "session-held": balance.sessions,
    }
    if balance.other_kinds:
        terms["of other kinds"] = balance.other_kinds
    excess = sum(terms.values()) - balance.capacity
    if not found and not excess:
        return None
    message = f"the {name} pool is off by {excess:+}: {' + '.join(f'{count} {term}' for term, count in terms.items())}"
    message += f" against a capacity of {balance.capacity}"
    for what, ids in found:
        more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
        message += f", {len(ids)} {what} (ids {' '.join(map(str, ids[:_IDS_SHOWN]))}{more})"
    return message, int(found[0][1][0]) if found else 0
