"""Checks every invariant of a pool's device state, on a copy on the host."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Kind
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.rings import Ring, Rings, View

Array = npt.NDArray[Any]


def refuse(problem: str, page: int = 0) -> PoolFault:
    return PoolFault(f"audit failed: {problem}", "corrupt", page, "audit")


def expect_none(offenders: Array, problem: str) -> None:
    """Raise for the first of `offenders`, whose id fills the braces in `problem`."""
    if len(offenders):
        others = f" (and {len(offenders) - 1} more)" if len(offenders) > 1 else ""
        raise refuse(problem.format(offenders[0]) + others, int(offenders[0]))


def repeats(ids: Array) -> Array:
    return np.flatnonzero(np.bincount(ids) > 1)


def held_ids(ring: Ring, kind: Kind) -> Array:
    return np.flatnonzero(ring.status.cpu().numpy() == layout.held_status(kind))


def audit_rings(state: Rings) -> None:
    """Each id is either in its ring, once, or held."""
    control = state.control.tolist()
    if control[layout.word_of(layout.Control.pending_low)] != layout.NO_FAULT:
        raise refuse("an operation was left half done")
    for ring in state.rings:
        name, (head, tail) = ring.name, control[2 * ring.number : 2 * ring.number + 2]
        if not 0 <= tail - head <= ring.capacity:
            raise refuse(f"the {name} ring of {ring.capacity} counts {tail - head} free")
        free = np.roll(ring.ids.cpu().numpy(), -(head % ring.capacity))[: tail - head]
        status = ring.status.cpu().numpy()
        expect_none(free[(free < 1) | (free > ring.capacity)], f"id {{}} is in the {name} ring but not in the pool")
        expect_none(repeats(free), f"id {{}} is in the {name} ring twice")
        held = np.isin(status, [layout.held_status(kind) for kind in Kind])
        expect_none(
            np.flatnonzero(~held & ((status < 0) | (status > max(Kind)))), f"{name} id {{}} has a broken status"
        )
        expect_none(free[held[free]], f"{name} id {{}} is both free and held")
        expect_none(np.flatnonzero(held[:1]), f"{name} id {{}}, the padding, is held")
        held[free] = held[0] = True
        expect_none(np.flatnonzero(~held), f"{name} id {{}} is lost: neither free nor held")


def audit_mapping(state: Rings, view: View, *, allow_unmapped: bool) -> None:
    """Held pages map, slot for slot, to held window pages that nothing else maps to."""
    assert state.mapping is not None and view.peers is not None
    mapping, size = state.mapping.cpu().numpy(), view.page_size
    if mapping[-1] != -1:
        raise refuse(f"the mapping ends in {mapping[-1]}, not -1")
    entries = mapping[:-1].reshape(-1, size)
    pages = np.flatnonzero(entries.any(axis=1))
    entries = entries[pages]
    peers = entries[:, 0] // size
    expect_none(np.setdiff1d(pages, held_ids(view.pages, view.kind)), "page {} is mapped but not held")
    strays = (entries != 0) & (entries != peers[:, None] * size + np.arange(size))
    expect_none(pages[strays.any(axis=1) | (peers <= 0)], "the slots of page {} do not map to one window page")
    held_peers = held_ids(view.peers, Kind.WINDOW)
    expect_none(pages[~np.isin(peers, held_peers)], "page {} maps to a window page that is not held")
    expect_none(repeats(peers), "window page {} is the peer of two pages")
    if not allow_unmapped:
        expect_none(np.setdiff1d(held_peers, peers), "window page {} is held, but no page maps to it")


def audit_entries(slots: Array, filled: Array, ring: Ring) -> None:
    """The rows hold exactly the slots that are held as theirs, once each, in the entries that the host has `filled`."""
    differing_rows = np.flatnonzero(((slots > 0) != filled).any(axis=1))
    named, held = slots[(slots != -1) & (slots != 0)], held_ids(ring, Kind.STATE)
    expect_none(np.setdiff1d(named, held), "a row names state slot {}, which is not held by a row")
    expect_none(repeats(named), "state slot {} is held twice")
    expect_none(np.setdiff1d(held, named), "state slot {} is held, but by no row")
    if len(differing_rows):
        raise refuse(f"the host and the device disagree on which entries row {differing_rows[0]} holds; release it")
