"""What the marker kernels share: the walk over chosen slots of many buffers, whatever their types and strides."""

import triton
import triton.language as tl

from fusedpool.kernels.ops import Buffer, Index
from fusedpool.kernels.triton.runs import load_index

_RECORD_WORDS = tl.constexpr(len(Buffer._fields))


@triton.jit
def _visit_buffer(
    record: tl.tensor,
    slots: Index,
    count: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    BITS: tl.constexpr,
    FILLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    address, num_slots, slot_stride = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    num_lines, line_stride = tl.load(record + 3), tl.load(record + 4)
    line_length, element_stride = tl.load(record + 5), tl.load(record + 6)
    marker, marker_stride = tl.load(record + 8), tl.load(record + 9)
    # Each line goes to a team of lanes that is just wide enough for it.
    width = count * 0 + 1
    while (width < BLOCK) & (width < line_length):
        width *= 2
    teams, lanes = BLOCK // width, tl.arange(0, BLOCK)
    mismatches = tl.full([BLOCK], 0, tl.int64)
    first = part * teams
    while first < count * num_lines:
        task = first + lanes // width
        nth = task // num_lines
        slot = load_index(slots, nth, nth < count)
        named = (nth < count) & (slot >= 0)
        markers = marker.to(tl.pointer_type(BITS)) + nth * marker_stride
        own = tl.load(markers, tl.where(marker_stride >= 0, named, False), other=0)
        bits = tl.where(marker_stride < 0, marker.to(BITS), own)
        line = address.to(tl.pointer_type(BITS)) + slot * slot_stride + (task - nth * num_lines) * line_stride
        done = count * 0
        while done < line_length:
            k = done + lanes % width
            element = line + k * element_stride
            live = named & (k < line_length)
            if FILLS:
                tl.store(element, bits, live & (slot < num_slots))
            else:
                differs = tl.load(element, live & (slot < num_slots), other=0) != bits
                mismatches += (live & (differs | (slot >= num_slots))).to(tl.int64)
            done += width
        first += parts * teams
    return mismatches


@triton.jit
def visit_buffers(
    buffers: tl.tensor, num_buffers: tl.tensor, slots: Index, count: tl.tensor, FILLS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Fill this program's share of the elements, or count its mismatches lane by lane."""
    parts = tl.maximum(tl.num_programs(0) // num_buffers, 1)
    mismatches = tl.full([BLOCK], 0, tl.int64)
    task = tl.program_id(0).to(tl.int64)
    while task < num_buffers * parts:
        record = buffers + task // parts * _RECORD_WORDS
        size, part = tl.load(record + 7), task % parts
        if size == 1:
            mismatches += _visit_buffer(record, slots, count, part, parts, tl.int8, FILLS, BLOCK)
        elif size == 2:
            mismatches += _visit_buffer(record, slots, count, part, parts, tl.int16, FILLS, BLOCK)
        elif size == 4:
            mismatches += _visit_buffer(record, slots, count, part, parts, tl.int32, FILLS, BLOCK)
        else:
            mismatches += _visit_buffer(record, slots, count, part, parts, tl.int64, FILLS, BLOCK)
        task += tl.num_programs(0)
    return mismatches
