"""Describes the buffers of a marker call to its kernel, as `ops.Buffer` records."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusedpool.kernels.ops import Weights
from fusedpool.runtime._native import buffer_key
from fusedpool.runtime.checks import check_count, check_tensor
from fusedpool.runtime.device import Device

_MAX_REMEMBERED = 256


class Layout(NamedTuple):
    records: Mapping[torch.dtype, Sequence[bytes]]  # by buffer type, each without its marker
    num_records: int
    weights: Weights

    def pack(self, markers: Mapping[torch.dtype, torch.Tensor | int]) -> bytes:
        """A zero word and then the records. Mismatches are counted in that word, which spares a launch to clear it."""
        packed = bytes(8)
        for dtype, records in self.records.items():
            marker = markers[dtype]  # one for each slot, or the bits of the one
            words = (marker, -1) if isinstance(marker, int) else (marker.data_ptr(), marker.stride(0))
            packed += struct.pack("2q", *words).join((*records, b""))
        return packed


_remembered: dict[object, Layout] = {}


def layout_of(buffers: Sequence[torch.Tensor], dim: int, device: Device) -> Layout:
    """Check and describe the buffers. Callers pass the same ones again and again, so the result is remembered."""
    key = dim, device.number, buffer_key(device, buffers)
    if (layout := _remembered.get(key)) is None:
        layout = _describe(buffers, dim, device.torch_device)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        if key[2] is not None:
            _remembered[key] = layout
    return layout


def _describe(buffers: Sequence[torch.Tensor], dim: int, device: torch.device) -> Layout:
    records: dict[torch.dtype, list[bytes]] = {}
    slot_elements = 0
    for buffer in buffers:
        check_tensor("each buffer, like slots,", buffer, device)
        if not -buffer.ndim <= dim < buffer.ndim:
            raise ValueError(f"a buffer of shape {list(buffer.shape)} has no dimension {dim}")
        if buffer.element_size() > 8:
            raise TypeError(f"buffers of {buffer.dtype} cannot be marked: elements may have up to 8 bytes")
        slots_first = buffer.detach().movedim(dim, 0)
        elements = check_count("the number of elements in a slot", slots_first.shape[1:].numel(), 0, (1 << 32) - 1)
        slot_elements += elements
        records.setdefault(buffer.dtype, []).extend(_records_of(slots_first) if elements else ())
    return Layout(records, sum(map(len, records.values())), Weights(slot_elements=slot_elements))


def _records_of(buffer: torch.Tensor) -> list[bytes]:
    size = buffer.element_size()
    axes: list[tuple[int, int]] = []  # (length, stride), innermost first, merged where they are contiguous
    for stride, length in sorted(zip(buffer.stride()[1:], buffer.shape[1:], strict=True)):
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif length != 1:
            axes.append((length, stride))
    elements, lines, *outer = axes + [(1, 1)] * (2 - len(axes))
    # A record has two axes besides the slot; a buffer with more becomes several records.
    corners = itertools.product(*([k * stride * size for k in range(length)] for length, stride in outer))
    geometry = (buffer.shape[0], buffer.stride(0), *lines, *elements, size)
    return [struct.pack("8q", buffer.data_ptr() + sum(corner), *geometry) for corner in corners]
