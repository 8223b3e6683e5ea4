"""Describes the buffers of a marker call to its kernel, as the `Buffer` records of `csrc/markers.h`."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusedpool.kernels._planner import buffer_key
from fusedpool.kernels.arguments import check_tensor

_pack_marker = struct.Struct("2q").pack
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_REMEMBERED = 256


class Layout(NamedTuple):
    records: Mapping[torch.dtype, Sequence[bytes]]  # by buffer type, each without its marker
    num_records: int
    slot_elements: int  # of one slot, over all buffers


class Marked(NamedTuple):
    """The checked arguments of a marker call."""

    buffers: Sequence[torch.Tensor]
    layout: Layout
    slots: torch.Tensor
    markers: Mapping[torch.dtype, torch.Tensor | int]  # by buffer type: one marker per slot, or the bits of the one
    dim: int


_remembered: dict[object, Layout] = {}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` seen as integers of the same width."""
    return tensor.view(_BITS[tensor.element_size()])


def layout_of(buffers: Sequence[torch.Tensor], dim: int, device: torch.device) -> Layout:
    """Check and describe the buffers. Callers pass the same ones again and again, so the result is remembered."""
    summary = buffer_key(buffers)
    if summary is None:
        return _describe(buffers, dim, device)
    key = (dim, device, summary)
    layout = _remembered.get(key)
    if layout is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        layout = _remembered[key] = _describe(buffers, dim, device)
    return layout


def _describe(buffers: Sequence[torch.Tensor], dim: int, device: torch.device) -> Layout:
    records: dict[torch.dtype, list[bytes]] = {}
    slot_elements = 0
    for buffer in buffers:
        check_tensor("each buffer, like slots,", buffer, device)
        if not -buffer.ndim <= dim < buffer.ndim:
            raise ValueError(f"a buffer of shape {list(buffer.shape)} has no dimension {dim}")
        if buffer.element_size() not in _BITS:
            raise TypeError(f"buffers of {buffer.dtype} cannot be marked: elements may have up to 8 bytes")
        slots_first = buffer.detach().movedim(dim, 0)
        elements = slots_first.shape[1:].numel()
        slot_elements += elements
        records.setdefault(buffer.dtype, []).extend(_records_of(slots_first) if elements else ())
    return Layout(records, sum(map(len, records.values())), slot_elements)


def _records_of(buffer: torch.Tensor) -> list[bytes]:
    size = buffer.element_size()
    axes: list[tuple[int, int]] = []  # (length, step), innermost first, merged where they are contiguous
    for stride, length in sorted(zip(buffer.stride()[1:], buffer.shape[1:], strict=True)):
        if axes and axes[-1][0] * axes[-1][1] == stride * size:
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif length != 1:
            axes.append((length, stride * size))
    elements, lines, *outer = axes + [(1, size)] * (2 - len(axes))
    # A record has two axes besides the slot; a buffer with more becomes several records.
    corners = itertools.product(*([k * step for k in range(length)] for length, step in outer))
    geometry = (buffer.shape[0], buffer.stride(0) * size, *lines, *elements, size)
    return [struct.pack("8q", buffer.data_ptr() + sum(corner), *geometry) for corner in corners]


def pack_records(marked: Marked) -> bytes:
    """A zero word and then the records. Mismatches are counted in that word, which spares a launch to clear it."""
    packed = bytes(8)
    for dtype, records in marked.layout.records.items():
        marker = marked.markers[dtype]
        if isinstance(marker, int):
            ending = _pack_marker(marker, -1)
        else:
            ending = _pack_marker(marker.data_ptr(), marker.stride()[0] * dtype.itemsize)
        packed += ending.join((*records, b""))
    return packed
