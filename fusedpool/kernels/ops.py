"""Every operation, declared once: its arguments, its phases and the size of its work.

An operation has three bodies, which take these arguments under these names: `reference.NAME`, `triton/NAME.py` and
`csrc/NAME.h`. Every argument is made of int64 words, and a tensor travels as its address and strides. So no size,
stride or index type can specialise a kernel. P is the page size.

`setup.py` runs this file before the package is built, so it imports only the standard library.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, TypeAlias

Pointer: TypeAlias = Annotated[int, "the address of int64 words"]

WHOLE = 0  # the phase in which one block does all of an operation
# How many launches an operation takes when it is spread over many blocks. `csrc/` names each phase.
NEVER_SPREAD, STATELESS, TAKE, RECLAIM = 0, 1, 2, 3
WORDS_PER_ITEM = 8  # Clearing this many mapping entries or buffer words counts as one item of work.
CELLS_PER_ITEM = 128  # So does clearing this many cells of a table, which lie side by side.


class Call(NamedTuple):
    """The first argument of every operation on a pool."""

    phase: int  # WHOLE, or which launch of a spread operation this is
    pool: Pointer  # a `layout.Pool`
    stamp: int  # names this call in a fault record


class RowsCall(NamedTuple):
    """The `Call` of an operation in which a row must not come twice. If one does, no row is touched: a BAD_COPY."""

    phase: int
    pool: Pointer
    stamp: int
    claims: int  # the address of an int32 for each row of a table, or entry of a row; 0 if the host checked the rows


class Index(NamedTuple):
    """A vector of int32 or int64, or nothing if its address is 0."""

    address: int
    stride: int  # in bytes, plus 1 for int64


ABSENT = Index(0, 0)


class Table(NamedTuple):
    """The request table: [num_rows, width] int32 slots. Strides are in bytes."""

    address: int
    row_stride: int
    column_stride: int
    num_rows: int
    width: int


class Batch(NamedTuple):
    """For each request, a row of the table and its positions from `start` up to `end`. The counts are the host's."""

    rows: Index  # [num_rows]
    starts: Index  # [num_rows]; absent in a decode
    ends: Index  # [num_rows]
    window_starts: Index  # [num_rows], or absent: fresh pages that end by here get no window peer
    num_rows: int
    num_tokens: int
    num_pages: int
    num_peers: int


NO_BATCH = Batch(ABSENT, ABSENT, ABSENT, ABSENT, 0, 0, 0, 0)


class Prefixes(NamedTuple):
    """The cached slots that each row of a batch begins with, up to its start. That must end a page."""

    addresses: Index  # [num_rows] of int64 slots, or 0 for a row that has them already
    num_tokens: int


class Lengths(NamedTuple):
    """A server's `seq_lens` and `orig_seq_lens`, and where each is to be written a token longer."""

    old: Index  # [num_rows], as all four
    old_original: Index
    grown: Pointer
    grown_original: int  # the address of int32
    num_rows: int


NO_PREFIXES, NO_LENGTHS = Prefixes(ABSENT, 0), Lengths(ABSENT, ABSENT, 0, 0, 0)


class Segments(NamedTuple):
    """Runs of slots that each begin a page. Each is given as the first slots of its pages."""

    first: Index  # [first_count]; passed by value, so that a lone segment needs no upload
    first_count: int
    others: Pointer  # [num_segments - 1, 3]: the same three words for each
    num_segments: int
    num_pages: int


class Entries(NamedTuple):
    """The entries of a state pool that a call names. Each row has three: its working slot, ping and pong.

    An empty entry holds -1. Under a server, which gives `working`, it holds 0: the server's forward passes may read the
    entries at any time, and write to the slot that they find there. Slot 0 pads.
    """

    slots: Pointer  # [max_rows, 3]: the slot in each entry
    working: int  # the address of a server's [max_rows] int32, which gets a copy of each working slot; or 0
    max_rows: int
    rows: Index  # [num_items]. An item whose row or column is out of range names no entry.
    columns: Index  # [num_items]
    num_items: int


class Buffer(NamedTuple):
    """What a marker operation visits: [num_slots, num_lines, line_length] elements. Strides are in elements."""

    address: int
    num_slots: int
    slot_stride: int
    num_lines: int
    line_stride: int
    line_length: int
    element_stride: int
    element_size: int
    marker: int  # the marker's bits, or the address of one marker per slot
    marker_stride: int  # -1 where `marker` holds the bits


class Band(NamedTuple):
    """One kind of page in SGLang's unified memory. Requests hold virtual pages, each bound to a physical one."""

    to_physical: Pointer  # [num_virtual]; -1 where nothing is bound. Page 0 pads, on both sides.
    to_virtual: Pointer  # [num_physical]
    num_virtual: int  # 0 for no band
    num_physical: int


class Placement(NamedTuple):
    """The physical pages that a band gives out: its holes first, and then `first`, `first + step` and so on."""

    band: Band
    holes: Index  # [num_holes]
    num_holes: int
    first: int
    step: int
    page_words: int  # to zero in each, or 0


class FreeList(NamedTuple):
    """`out` gets the old list and then the pages that are freed."""

    old: Pointer  # [num_old]
    num_old: int
    out: Pointer


class Freed(NamedTuple):
    """What one band gets back: the pages of `num_runs` runs of slots, which follow the band before's."""

    band: Band
    claims: int  # the address of [num_virtual] int32, all UNCLAIMED between calls
    page_size: int
    num_runs: int
    num_pages: int
    ids: FreeList  # virtual
    holes: FreeList  # physical


class Weights(NamedTuple):
    """What an operation's size depends on, besides its arguments."""

    mapped_slots: int = 0  # to clear for each page that is freed
    zeroing: int = 0  # items of work for each block that is taken from a unified pool
    slot_elements: int = 0  # of one slot, over all of a marker call's buffers

    def taking(self, batch: Batch) -> int:
        return batch.num_tokens + (batch.num_pages + batch.num_peers) * self.zeroing

    def freeing(self, num_pages: int) -> int:
        return num_pages + num_pages * self.mapped_slots // WORDS_PER_ITEM


class Operation:
    """Made from a function whose parameters, after the weights, are the kernel's. It returns the size of the work."""

    def __init__(self, size: Callable[..., int], phases: int) -> None:
        self.name, self.size, self.phases, self.code = size.__name__, size, phases, len(OPERATIONS)
        self.parameters: dict[str, Any] = dict(list(size.__annotations__.items())[1:-1])
        self.claims_rows = self.parameters.get("call") is RowsCall
        OPERATIONS[self.name] = self

    def typed(self, args: Iterable[Any], word: Callable[[Any, int], Any] = lambda kind, value: value) -> list[Any]:
        """`args` in their declared tuple types, with `word(its type, its value)` for each word."""

        def convert(kind: Any, value: Any) -> Any:
            return word(kind, value) if kind in (int, Pointer) else kind(*map(convert, fields_of(kind), value))

        return [convert(kind, value) for kind, value in zip(self.parameters.values(), args, strict=True)]


OPERATIONS: dict[str, Operation] = {}


def fields_of(kind: Any) -> Iterable[Any]:
    return list(kind.__annotations__.values())


def cpp_entries(operations: Iterable[Operation]) -> str:
    """C++ that includes these operations, and gives each an entry point that takes one struct."""
    lines = []
    for op in (operations := list(operations)):
        types = [{int: "i64", Pointer: "i64*"}.get(kind, kind.__name__) for kind in op.parameters.values()]
        fields = " ".join(f"{kind} {name};" for kind, name in zip(types, op.parameters, strict=True))
        call = f"{op.name}({', '.join(f'args.{name}' for name in op.parameters)})"
        lines += [f'#include "{op.name}.h"', f"namespace fusedpool {{ struct {op.name}_args {{ {fields} }};"]
        lines += [f"FP_ENTRY({op.name}, {call}) }}"]
    return "\n".join([*lines, f"#define FP_EACH_KERNEL(X) {' '.join(f'X({op.name})' for op in operations)}\n"])


def _operation(phases: int) -> Callable[[Callable[..., int]], Operation]:
    return lambda size: Operation(size, phases)


@_operation(TAKE)
def alloc(weights: Weights, call: Call, num_tokens: int, num_pages: int, num_peers: int, out: Pointer) -> int:
    """Write `num_tokens` slots on fresh pages to `out`."""
    return num_tokens + (num_pages + num_peers) * weights.zeroing


@_operation(TAKE)
def extend(weights: Weights, call: RowsCall, prefixes: Prefixes, table: Table, batch: Batch, out: Pointer) -> int:
    """Grow each row from its start to its end, filling its partial page first. `out` gets the new slots too."""
    return weights.taking(batch) + prefixes.num_tokens


@_operation(TAKE)
def append(weights: Weights, call: Call, batch: Batch, out: Pointer) -> int:
    """Extend with no table. Instead of each row, the batch has its last slot, which names its partial page."""
    return weights.taking(batch)


@_operation(TAKE)
def decode(weights: Weights, call: RowsCall, table: Table, batch: Batch, out: Pointer) -> int:
    """Grow each row by one token, to its end. The page of the token before must be held, even if it is full."""
    return weights.taking(batch)


@_operation(NEVER_SPREAD)
def step(
    weights: Weights,
    call: RowsCall,  # its stamp is the release's
    evict_stamp: int,
    decode_stamp: int,
    lengths: Lengths,  # written first, so the decode's ends may be its `grown`
    table: Table,
    released: Batch,
    evicted: Batch,
    decoded: Batch,
    out: Pointer,  # [decoded.num_rows]
    window_out: Pointer,  # the same; written only where there is a window side
) -> int:
    """Release, evict, decode and translate, one after another in one block."""
    return released.num_pages + evicted.num_pages + decoded.num_rows


@_operation(RECLAIM + 1)
def release(weights: Weights, call: Call, table: Table, batch: Batch) -> int:
    """Free pages ceil(start / P) up to ceil(end / P) of each row, and those of their window peers that are left.

    The last phase writes padding over those pages in the table, so that the row no longer names them.
    """
    return weights.freeing(batch.num_pages) + batch.num_tokens // CELLS_PER_ITEM


@_operation(RECLAIM)
def evict(weights: Weights, call: Call, table: Table, batch: Batch) -> int:
    """Free the window peers of pages floor(start / P) up to floor(end / P) of each row."""
    return weights.freeing(batch.num_pages)


@_operation(RECLAIM)
def free(weights: Weights, call: Call, slots: Index, count: int) -> int:
    """Free each page that the slots touch, and its window peer."""
    return count


@_operation(RECLAIM)
def free_window(weights: Weights, call: Call, slots: Index, count: int) -> int:
    """Free the window peer of each page that the slots touch, where it still has one."""
    return count


@_operation(RECLAIM)
def free_segments(weights: Weights, call: Call, segments: Segments) -> int:
    """Free the pages of each segment, and those of their window peers that are left."""
    return weights.freeing(segments.num_pages)


@_operation(RECLAIM)
def evict_segments(weights: Weights, call: Call, segments: Segments) -> int:
    """Free the window peers of the pages of each segment."""
    return weights.freeing(segments.num_pages)


@_operation(phases=2)
def remap(weights: Weights, call: Call, slots: Index, window_slots: Index, count: int) -> int:
    """Point each page that the slots touch at the page of the matching window slot, or at nothing for page 0."""
    return count


@_operation(phases=2)
def sort_free(weights: Weights, call: Call, num_pages: int) -> int:
    """Put the free ids of a ring of `num_pages` in ascending order, from its head on."""
    return num_pages


# One block does all the entries of a state operation. Only zeroing a unified pool's blocks is worth spreading.
# `acquire` and `track` do the same, and so do `commit` and `release_states`. Their names tell a request's start and end
# from its checkpoints, in a fault, on a timeline and in a tuned table.


@_operation(TAKE)
def acquire(weights: Weights, call: RowsCall, entries: Entries, num_slots: int, out: Pointer) -> int:
    """Give a slot to each entry that is empty, or to none. `out` gets what each entry then holds."""
    return 1 + num_slots * weights.zeroing


@_operation(TAKE)
def track(weights: Weights, call: RowsCall, entries: Entries, num_slots: int, out: Pointer) -> int:
    """`acquire`, for the checkpoints that are about to be written."""
    return 1 + num_slots * weights.zeroing


@_operation(NEVER_SPREAD)
def commit(weights: Weights, call: Call, entries: Entries) -> int:
    """Free the slot in each entry that has one, and leave the entry empty."""
    return 1


@_operation(NEVER_SPREAD)
def donate(weights: Weights, call: Call, entries: Entries, out: Pointer) -> int:
    """Move the slot in each entry, or -1, to `out`. The slot stays held, as a cache's."""
    return 1


@_operation(NEVER_SPREAD)
def release_states(weights: Weights, call: Call, entries: Entries) -> int:
    """`commit`, for the entries of requests that have ended."""
    return 1


@_operation(NEVER_SPREAD)
def held(weights: Weights, call: Call, entries: Entries, out: Pointer) -> int:
    """Write to `out` how many of the entries hold a slot."""
    return 1


@_operation(STATELESS)
def translate(weights: Weights, mapping: Pointer, num_slots: int, slots: Index, count: int, out: Pointer) -> int:
    """Look up window slots: -1 for a negative slot, and padding for one past the pool."""
    return count


@_operation(STATELESS)
def fill_slots(weights: Weights, buffers: Pointer, num_buffers: int, slots: Index, count: int) -> int:
    """Write the marker to every element of the slots, in each `Buffer`."""
    return count * weights.slot_elements


@_operation(STATELESS)
def count_mismatches(
    weights: Weights, buffers: Pointer, num_buffers: int, slots: Index, count: int, total: Pointer
) -> int:
    """Add to `total` the elements of the slots whose bits differ from the marker's."""
    return count * weights.slot_elements


# These work on the tables of SGLang's unified memory. Their pool only records faults.


@_operation(STATELESS)
def bind(
    weights: Weights,
    call: RowsCall,
    ids: Index,  # [num_pages] virtual pages
    num_pages: int,
    owner: Placement,
    window: Placement,
    memory: Pointer,
    table: Table,
    rows: Index,  # [num_rows]
    lens: Index,  # [num_rows], before the decode
    num_rows: int,
    page_size: int,
    out: Pointer,  # [num_rows]
    entries: Pointer,  # [num_entries, 2] addresses of int64
    num_entries: int,
) -> int:
    """Bind the ids in both bands and zero their pages. Then grow each row by a token, or put each id in its entries."""
    return 1 + num_pages * (owner.page_words + window.page_words) // WORDS_PER_ITEM


@_operation(RECLAIM)
def unbind(
    weights: Weights,
    call: Call,
    bands: Pointer,  # [num_bands] `Freed`
    num_bands: int,
    runs: Pointer,  # [the bands' runs, 3]: an `Index` of one slot for each page, and its count
    entries: Pointer,  # [num_entries] addresses of int64
    num_entries: int,
    released: Pointer,  # [num_released, 2]: the address and count of int32 cells of a table
    num_released: int,
    work: int,
) -> int:
    """Unbind pages and add them to their bands' free lists, with padding for a faulty one.

    Then set the entries to -1, and write padding over the released cells. The runs may lie in either.
    """
    return work


@_operation(RECLAIM)
def rebind(
    weights: Weights,
    call: Call,
    band: Band,
    first: int,  # Pages from here...
    end: int,  # ...to here hold all that is bound, and the new span.
    new_first: int,
    new_end: int,
    sources: Pointer,  # [max_moves], padded with page 0
    targets: Pointer,  # [max_moves]
    max_moves: int,
    holes: Pointer,  # [num_holes]
    num_holes: int,
) -> int:
    """Bind each page outside the new span to a vacant one inside, and list those moves and the holes that are left."""
    return end - first
