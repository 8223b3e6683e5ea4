"""Describes the buffers of a marker call to its kernel, as the `Buffer` records of `csrc/markers.h`."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

_pack_word = struct.Struct("q").pack
_pack_marker = struct.Struct("2q").pack
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Marked(NamedTuple):
    """The checked arguments of a marker call."""

    buffers: Sequence[torch.Tensor]
    slots: torch.Tensor
    markers: Mapping[torch.dtype, torch.Tensor | int]  # by buffer type: one marker per slot, or the bits of the one
    dim: int


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` seen as integers of the same width."""
    return tensor.view(_BITS[tensor.element_size()])


@lru_cache(maxsize=1024)
def _records(
    shape: torch.Size, strides: tuple[int, ...], size: int, dim: int
) -> tuple[tuple[tuple[int, bytes], ...], int]:
    """The byte offset and geometry of each record for such a buffer, and how many elements one slot has."""
    dim %= len(shape)
    axes: list[tuple[int, int]] = []  # (length, step), innermost first, merged where they are contiguous
    for stride, length in sorted((strides[d], shape[d]) for d in range(len(shape)) if d != dim and shape[d] != 1):
        if length == 0:
            return (), 0
        if axes and axes[-1][0] * axes[-1][1] == stride * size:
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        else:
            axes.append((length, stride * size))
    elements, lines, *outer = axes + [(1, size)] * (2 - len(axes))
    geometry = struct.pack("7q", shape[dim], strides[dim] * size, *lines, *elements, size)
    # A record has two axes besides the slot; a buffer with more becomes several records.
    offsets = [
        sum(steps) for steps in itertools.product(*([k * step for k in range(length)] for length, step in outer))
    ]
    return tuple((offset, geometry) for offset in offsets), len(offsets) * lines[0] * elements[0]


def describe_buffers(marked: Marked) -> tuple[bytes, int, int]:
    """A zero word and then the records; how many records there are; and one slot's elements over all buffers.

    The zero is where mismatches are counted, so that the upload also does the work of a second launch.
    """
    markers = {
        dtype: _pack_marker(marker, -1)
        if isinstance(marker, int)
        else _pack_marker(marker.data_ptr(), marker.stride(0) * dtype.itemsize)
        for dtype, marker in marked.markers.items()
    }
    parts = [_pack_word(0)]
    slot_elements, dim = 0, marked.dim
    for buffer in marked.buffers if marked.slots.numel() else ():
        dtype, address = buffer.dtype, buffer.data_ptr()
        records, elements = _records(buffer.shape, buffer.stride(), dtype.itemsize, dim)
        slot_elements += elements
        for offset, geometry in records:
            parts += _pack_word(address + offset), geometry, markers[dtype]
    return b"".join(parts), len(parts) // 3, slot_elements
