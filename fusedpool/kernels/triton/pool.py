"""A pool's state as Triton kernels see it. `layout.py` describes every word."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedpool.kernels import layout
from fusedpool.kernels.layout import Fault

# A kernel can read a global only if it is a constexpr.
WHOLE = tl.constexpr(layout.WHOLE)
KIND_SHIFT = tl.constexpr(layout.KIND_SHIFT)
UNCLAIMED = tl.constexpr(layout.UNCLAIMED)
DONATED_MARK = tl.constexpr(layout.held_mark(layout.Kind.DONATED))
START = tl.constexpr(layout.START)
PEER_START = tl.constexpr(layout.PEER_START)
DOUBLE_FREE = tl.constexpr(Fault.DOUBLE_FREE.value)
OUT_OF_RANGE = tl.constexpr(Fault.OUT_OF_RANGE.value)
NOT_HELD = tl.constexpr(Fault.NOT_HELD.value)
EXHAUSTED = tl.constexpr(Fault.EXHAUSTED.value)
BAD_PEER = tl.constexpr(Fault.BAD_PEER.value)
BAD_COPY = tl.constexpr(Fault.BAD_COPY.value)
_PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
_CONTROL = tl.constexpr(layout.CONTROL)
_MAPPING = tl.constexpr(layout.MAPPING)
_MEMORY = tl.constexpr(layout.MEMORY)
_BLOCK_WORDS = tl.constexpr(layout.BLOCK_WORDS)
_MAIN_SIDE = tl.constexpr(layout.MAIN_SIDE)
_PEER_SIDE = tl.constexpr(layout.PEER_SIDE)
_ALARMS = tl.constexpr(layout.ALARMS)
_ALARM_WORDS = tl.constexpr(layout.ALARM_WORDS)
_FAULT_STAMP = tl.constexpr(layout.FAULT_STAMP)
_FAULT_KIND = tl.constexpr(layout.FAULT_KIND)
_FAULT_PAGE = tl.constexpr(layout.FAULT_PAGE)
_PENDING_LOW = tl.constexpr(layout.PENDING_LOW)
_PENDING_HIGH = tl.constexpr(layout.PENDING_HIGH)
_NO_FAULT = tl.constexpr(layout.NO_FAULT)
_OPERATION_BITS = tl.constexpr(layout.OPERATION_BITS)
_MAP_SPAN = tl.constexpr(4)  # mapping entries per page and store: one 32-byte sector


class Side(NamedTuple):
    ring: tl.tensor  # [capacity] int32
    marks: tl.tensor  # [capacity + 1] int32
    counters: tl.tensor  # [2] int64: head, tail
    capacity: tl.tensor
    kind: tl.tensor


class Pool(NamedTuple):
    page_size: tl.tensor
    control: tl.tensor
    mapping: tl.tensor
    memory: tl.tensor
    block_words: tl.tensor  # 0 unless several kinds share one buffer
    has_mapping: tl.tensor
    has_peer: tl.tensor
    shares_ring: tl.tensor
    main: Side
    peer: Side
    alarms: tl.tensor  # [kinds of fault, 3] int64, in the host's memory


@triton.jit
def _open_side(words: tl.tensor) -> Side:
    return Side(
        tl.load(words).to(tl.pointer_type(tl.int32)),
        tl.load(words + 1).to(tl.pointer_type(tl.int32)),
        tl.load(words + 2).to(tl.pointer_type(tl.int64)),
        tl.load(words + 3),
        tl.load(words + 4),
    )


@triton.jit
def open_pool(pool_ptr: tl.tensor) -> Pool:
    words = pool_ptr.to(tl.pointer_type(tl.int64))
    mapping = tl.load(words + _MAPPING)
    peer = _open_side(words + _PEER_SIDE)
    return Pool(
        tl.load(words + _PAGE_SIZE),
        tl.load(words + _CONTROL).to(tl.pointer_type(tl.int64)),
        mapping.to(tl.pointer_type(tl.int64)),
        tl.load(words + _MEMORY).to(tl.pointer_type(tl.int64)),
        tl.load(words + _BLOCK_WORDS),
        mapping != 0,
        peer.capacity != 0,
        tl.load(words + _MAIN_SIDE) == tl.load(words + _PEER_SIDE),
        _open_side(words + _MAIN_SIDE),
        peer,
        tl.load(words + _ALARMS).to(tl.pointer_type(tl.int64)),
    )


@triton.jit
def counters_of(side: Side) -> tuple[tl.tensor, tl.tensor]:
    """The head and the tail, or zeros for a side that is absent."""
    head = tl.load(side.counters, side.capacity != 0, other=0, volatile=True)
    return head, tl.load(side.counters + 1, side.capacity != 0, other=0, volatile=True)


@triton.jit
def mark_of(side: Side, page: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each page's mark, or 0 where it is masked or outside the side."""
    return tl.load(side.marks + page, mask & (page > 0) & (page <= side.capacity), other=0, volatile=True)


@triton.jit
def holds(side: Side, page: tl.tensor, mask: tl.tensor) -> tl.tensor:
    mark = mark_of(side, page, mask)
    return (mark != 0) & (mark >> KIND_SHIFT == side.kind)


@triton.jit
def claim(side: Side, page: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    """The lowest index wins, so every rank builds the same ring."""
    tl.atomic_min(side.marks + page, (side.kind << KIND_SHIFT | index).to(tl.int32), mask, sem="relaxed")


@triton.jit
def has_won(side: Side, page: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    mark = mark_of(side, page, mask)
    return (mark != 0) & (mark == side.kind << KIND_SHIFT | index)


@triton.jit
def mark_held(side: Side, page: tl.tensor, mask: tl.tensor) -> None:
    tl.store(side.marks + page, (side.kind << KIND_SHIFT | UNCLAIMED).to(tl.int32), mask)


@triton.jit
def ring_at(side: Side, position: tl.tensor) -> tl.tensor:
    """`position` is below twice the capacity, which spares a division per page."""
    return side.ring + tl.where(position >= side.capacity, position - side.capacity, position)


@triton.jit
def push(side: Side, position: tl.tensor, page: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ring_at(side, position), page.to(tl.int32), mask)
    tl.store(side.marks + page, side.kind.to(tl.int32), mask)


@triton.jit
def peer_of(pool: Pool, page: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A page's first slot speaks for it: where that maps to nothing, so does the rest."""
    slot = tl.load(pool.mapping + page * pool.page_size, tl.where(pool.has_mapping, mask, False), other=0)
    return tl.maximum(slot // pool.page_size, 0)


@triton.jit
def map_pages(pool: Pool, page: tl.tensor, peer: tl.tensor, mask: tl.tensor) -> None:
    """Point each page at its peer, or at nothing where that is 0."""
    first = pool.page_size * 0
    while first < pool.page_size:
        offset = first + tl.arange(0, _MAP_SPAN)[None, :]
        slots = tl.where(peer[:, None] > 0, peer[:, None] * pool.page_size + offset, 0)
        tl.store(
            pool.mapping + page[:, None] * pool.page_size + offset, slots, mask[:, None] & (offset < pool.page_size)
        )
        first += _MAP_SPAN


@triton.jit
def report(pool: Pool, index: tl.tensor, kind: tl.tensor, page: tl.tensor, mask: tl.tensor) -> None:
    """Both words lead with the item's index, so both minima come from the same, first, item."""
    key = index << 35 | (index * 0 + kind) << 32
    tl.atomic_min(pool.control + _PENDING_LOW + index * 0, key | page & 0xFFFFFFFF, mask, sem="relaxed")
    tl.atomic_min(pool.control + _PENDING_HIGH + index * 0, key | page >> 32, mask, sem="relaxed")


@triton.jit
def report_call(pool: Pool, kind: tl.tensor, mask: tl.tensor) -> None:
    """Report a fault of the call as a whole."""
    zero = pool.page_size * 0
    report(pool, zero, kind, zero, mask & (tl.program_id(0) == 0))


@triton.jit
def publish_fault(pool: Pool, stamp: tl.tensor) -> None:
    """For program 0, once all reports are in: record this call's first fault, unless the host has yet to read one."""
    low = tl.load(pool.control + _PENDING_LOW, volatile=True)
    high = tl.load(pool.control + _PENDING_HIGH, volatile=True)
    unread = tl.load(pool.control + _FAULT_STAMP) >> _OPERATION_BITS == stamp >> _OPERATION_BITS
    faulted, kind, page = low != _NO_FAULT, low >> 32 & 7, low & 0xFFFFFFFF | high << 32
    alarm = pool.alarms + kind * _ALARM_WORDS
    first = tl.load(alarm, faulted, other=1, volatile=True) == 0
    tl.debug_barrier()
    tl.store(alarm, stamp, first)
    tl.store(alarm + 1, page, first)
    tl.store(alarm + 2, stamp, faulted)
    tl.store(pool.control + _FAULT_STAMP, stamp, faulted & ~unread)
    tl.store(pool.control + _FAULT_KIND, kind, faulted & ~unread)
    tl.store(pool.control + _FAULT_PAGE, page, faulted & ~unread)
    tl.store(pool.control + _PENDING_LOW, _NO_FAULT, faulted)
    tl.store(pool.control + _PENDING_HIGH, _NO_FAULT, faulted)
