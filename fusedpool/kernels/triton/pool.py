"""A pool's state as Triton kernels see it. `layout.py` describes every word."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels import layout, ops
from fusedpool.kernels.layout import Control, Fault, word_of
from fusedpool.kernels.ops import Call

# A kernel can read a global only if it is a constexpr.
WHOLE = tl.constexpr(ops.WHOLE)
KIND_SHIFT = tl.constexpr(layout.KIND_SHIFT)
UNCLAIMED = tl.constexpr(layout.UNCLAIMED)
START = tl.constexpr(word_of(Control.start))
PEER_START = tl.constexpr(word_of(Control.peer_start))
DOUBLE_FREE = tl.constexpr(Fault.DOUBLE_FREE.value)
OUT_OF_RANGE = tl.constexpr(Fault.OUT_OF_RANGE.value)
NOT_HELD = tl.constexpr(Fault.NOT_HELD.value)
EXHAUSTED = tl.constexpr(Fault.EXHAUSTED.value)
BAD_PEER = tl.constexpr(Fault.BAD_PEER.value)
BAD_COPY = tl.constexpr(Fault.BAD_COPY.value)
_CONTROL = tl.constexpr(word_of(layout.Pool.control))
_MAPPING = tl.constexpr(word_of(layout.Pool.mapping))
_MEMORY = tl.constexpr(word_of(layout.Pool.memory))
_BLOCK_WORDS = tl.constexpr(word_of(layout.Pool.block_words))
_CLEARS_ALL = tl.constexpr(word_of(layout.Pool.clears_all))
_PAGES = tl.constexpr(word_of(layout.Pool.pages))
_PEERS = tl.constexpr(word_of(layout.Pool.peers))
_ALARMS = tl.constexpr(word_of(layout.Pool.alarms))
_FAULT = tl.constexpr(word_of(Control.fault_stamp))  # then its kind and its page
_PENDING = tl.constexpr(word_of(Control.pending_low))  # then the high word
_NO_FAULT = tl.constexpr(layout.NO_FAULT)
_OPERATION_BITS = tl.constexpr(layout.OPERATION_BITS)
_MAP_SPAN = tl.constexpr(4)  # mapping entries per page and store: one 32-byte sector


class Ring(NamedTuple):
    ids: tl.tensor  # [capacity] int32
    status: tl.tensor  # [capacity + 1] int32
    counters: tl.tensor  # [2] int64: head, tail
    capacity: tl.tensor
    kind: tl.tensor


class Pool(NamedTuple):
    page_size: tl.tensor
    page_shift: tl.tensor
    control: tl.tensor
    mapping: tl.tensor
    memory: tl.tensor
    block_words: tl.tensor  # 0 unless several kinds share one buffer
    clears_all: tl.tensor
    has_mapping: tl.tensor
    has_peers: tl.tensor
    shares_ring: tl.tensor
    pages: Ring
    peers: Ring
    alarms: tl.tensor  # [kinds of fault, 3] int64, in the host's memory


@triton.jit
def _open_ring(words: tl.tensor) -> Ring:
    return Ring(
        tl.load(words).to(tl.pointer_type(tl.int32)),
        tl.load(words + 1).to(tl.pointer_type(tl.int32)),
        tl.load(words + 2).to(tl.pointer_type(tl.int64)),
        tl.load(words + 3),
        tl.load(words + 4),
    )


@triton.jit
def open_pool(call: Call) -> Pool:
    words = call.pool
    mapping = tl.load(words + _MAPPING)
    peers = _open_ring(words + _PEERS)
    return Pool(
        tl.load(words),
        tl.load(words + 1),
        tl.load(words + _CONTROL).to(tl.pointer_type(tl.int64)),
        mapping.to(tl.pointer_type(tl.int64)),
        tl.load(words + _MEMORY).to(tl.pointer_type(tl.int64)),
        tl.load(words + _BLOCK_WORDS),
        tl.load(words + _CLEARS_ALL),
        mapping != 0,
        peers.capacity != 0,
        tl.load(words + _PAGES) == tl.load(words + _PEERS),
        _open_ring(words + _PAGES),
        peers,
        tl.load(words + _ALARMS).to(tl.pointer_type(tl.int64)),
    )


@triton.jit
def counters_of(ring: Ring) -> tuple[tl.tensor, tl.tensor]:
    """The head and the tail, or zeros for a ring that is absent."""
    head = tl.load(ring.counters, ring.capacity != 0, other=0, volatile=True)
    return head, tl.load(ring.counters + 1, ring.capacity != 0, other=0, volatile=True)


@triton.jit
def status_of(ring: Ring, page: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each page's status, or 0 where it is masked or outside the ring."""
    return tl.load(ring.status + page, mask & (page > 0) & (page <= ring.capacity), other=0, volatile=True)


@triton.jit
def holds(ring: Ring, page: tl.tensor, mask: tl.tensor) -> tl.tensor:
    status = status_of(ring, page, mask)
    return (status != 0) & (status >> KIND_SHIFT == ring.kind)


@triton.jit
def claim(ring: Ring, page: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    """The lowest index wins, so every rank builds the same ring."""
    tl.atomic_min(ring.status + page, (ring.kind << KIND_SHIFT | index).to(tl.int32), mask, sem="relaxed")


@triton.jit
def has_won(ring: Ring, page: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    status = status_of(ring, page, mask)
    return (status != 0) & (status == ring.kind << KIND_SHIFT | index)


@triton.jit
def set_held(ring: Ring, page: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ring.status + page, (ring.kind << KIND_SHIFT | UNCLAIMED).to(tl.int32), mask)


@triton.jit
def set_free(ring: Ring, page: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ring.status + page, ring.kind.to(tl.int32), mask)


@triton.jit
def ring_at(ring: Ring, position: tl.tensor) -> tl.tensor:
    """`position` is below twice the capacity, which spares a division per page."""
    return ring.ids + tl.where(position >= ring.capacity, position - ring.capacity, position)


@triton.jit
def wrapped(ring: Ring, counter: tl.tensor) -> tl.tensor:
    return counter % tl.maximum(ring.capacity, 1)


@triton.jit
def page_of_slot(pool: Pool, slot: tl.tensor) -> tl.tensor:
    """0 for a negative slot. A GPU has no instruction that divides."""
    slot = tl.maximum(slot, 0)
    if pool.page_shift >= 0:
        slot >>= pool.page_shift.to(slot.dtype)
    else:
        slot //= pool.page_size.to(slot.dtype)
    return slot


@triton.jit
def look_up(pool: Pool, page: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether each page is held, and if so its peer or 0. A page's first slot speaks for it in the mapping.

    The second load does not wait for the first, so it may meet another lane's store. Then its value is not used.
    """
    inside = (page > 0) & (page <= pool.pages.capacity)
    held = holds(pool.pages, page, inside)
    entry = pool.mapping + page * pool.page_size
    slot = tl.load(entry, tl.where(pool.has_mapping, inside, False), other=0, volatile=True)
    return held, page_of_slot(pool, tl.where(held, slot.to(tl.int32), 0))


@triton.jit
def map_pages(pool: Pool, page: tl.tensor, peer: tl.tensor | None) -> None:
    """Point each int32 page but 0 at its peer, or at nothing where that is 0 or None."""
    size, lanes = pool.page_size.to(tl.int32), tl.arange(0, page.shape[0] * _MAP_SPAN)
    own = tl.gather(page * size, lanes // _MAP_SPAN, 0)
    target = tl.zeros_like(own) if peer is None else tl.gather(peer * size, lanes // _MAP_SPAN, 0)
    first = size * 0
    while first < size:
        offset = first + lanes % _MAP_SPAN
        tl.store(pool.mapping + own + offset, tl.where(target > 0, target + offset, 0), (own > 0) & (offset < size))
        first += _MAP_SPAN


@triton.jit
def report(pool: Pool, index: tl.tensor, kind: tl.tensor, page: tl.tensor, mask: tl.tensor) -> None:
    """Both words lead with the item's index, so both minima come from the same, first, item."""
    key = index << 35 | (index * 0 + kind) << 32
    tl.atomic_min(pool.control + _PENDING + index * 0, key | page & 0xFFFFFFFF, mask, sem="relaxed")
    tl.atomic_min(pool.control + _PENDING + 1 + index * 0, key | page >> 32, mask, sem="relaxed")


@triton.jit
def report_call(pool: Pool, kind: tl.tensor, mask: tl.tensor) -> None:
    """Report a fault of the call as a whole."""
    zero = pool.page_size * 0
    report(pool, zero, kind, zero, mask & (tl.program_id(0) == 0))


@triton.jit
def publish_fault(pool: Pool, stamp: tl.tensor) -> None:
    """For program 0, once all reports are in: record this call's first fault, unless the host has yet to read one."""
    low = tl.load(pool.control + _PENDING, volatile=True)
    if low != _NO_FAULT:
        kind, page = low >> 32 & 7, low & 0xFFFFFFFF | tl.load(pool.control + _PENDING + 1, volatile=True) << 32
        was_read = tl.load(pool.control + _FAULT) >> _OPERATION_BITS != stamp >> _OPERATION_BITS
        alarm = pool.alarms + kind * 3
        first = tl.load(alarm, volatile=True) == 0
        tl.debug_barrier()
        tl.store(alarm, stamp, first)
        tl.store(alarm + 1, page, first)
        tl.store(alarm + 2, stamp)
        tl.store(pool.control + _FAULT, stamp, was_read)
        tl.store(pool.control + _FAULT + 1, kind, was_read)
        tl.store(pool.control + _FAULT + 2, page, was_read)
        tl.store(pool.control + _PENDING, _NO_FAULT)
        tl.store(pool.control + _PENDING + 1, _NO_FAULT)
