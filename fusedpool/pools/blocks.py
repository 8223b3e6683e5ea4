"""How tokens and states lie in the equal blocks of a unified pool, and which page size wastes least.

A block is `page_size` equal token strides. A token's keys and values for all layers lie within its stride, so a layer's
keys are one evenly strided view over all slots. A state fills a block from its start.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fusedpool.kernels.layout import cdiv
from fusedpool.runtime.checks import check_count

ALIGNMENT = 16  # bytes: the widest vector load


def _aligned(num_bytes: int) -> int:
    return cdiv(num_bytes, ALIGNMENT) * ALIGNMENT


def _check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    """The attention layers that one side of a pool serves."""

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    value_dim: int | None = None  # where values are not as wide as keys

    def __post_init__(self) -> None:
        sizes = ["layers", "heads", "head_dim"]
        for name in sizes if self.value_dim is None else [*sizes, "value_dim"]:
            object.__setattr__(self, name, check_count(name, getattr(self, name), 1))  # A numpy integer overflows.
        _check_dtype(self.dtype)


@dataclass(frozen=True, kw_only=True)
class StateLayout:
    """The recurrent layers. `parts` gives the shape and type of each part of a layer's state, such as conv."""

    layers: int
    parts: Mapping[str, tuple[Sequence[int], torch.dtype]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", check_count("layers", self.layers, 1))
        if not self.parts:
            raise ValueError("a state needs at least one part")
        for name, (shape, dtype) in self.parts.items():
            _check_dtype(dtype)
            for length in shape:
                check_count(f"each length of part {name!r}", length, 1)


@dataclass(frozen=True)
class Record:
    """Named parts, for each layer in turn: what one token or one state slot stores."""

    layers: int
    parts: Mapping[str, tuple[int, tuple[int, ...], torch.dtype]]  # offset within a layer, shape, type
    layer_bytes: int
    payload_bytes: int  # of all layers, without padding

    @classmethod
    def of(cls, layout: KVLayout | StateLayout) -> "Record":
        if isinstance(layout, KVLayout):
            widths = {"keys": layout.head_dim, "values": layout.value_dim or layout.head_dim}
            layout = StateLayout(
                layers=layout.layers, parts={name: ((layout.heads, dim), layout.dtype) for name, dim in widths.items()}
            )
        parts, offset, payload = {}, 0, 0
        for name, (lengths, dtype) in layout.parts.items():
            shape = tuple(map(int, lengths))
            parts[name] = (offset, shape, dtype)
            payload += math.prod(shape) * dtype.itemsize
            offset += _aligned(math.prod(shape) * dtype.itemsize)
        return cls(layout.layers, parts, offset, payload * layout.layers)

    @property
    def num_bytes(self) -> int:
        return self.layers * self.layer_bytes

    def view(self, memory: torch.Tensor, stride_bytes: int, name: str) -> torch.Tensor:
        """[layers, slots, *shape] of one part, where records are `stride_bytes` apart."""
        offset, shape, dtype = self.parts[name]
        layers = memory.view(-1, stride_bytes)[:, : self.num_bytes].unflatten(1, (self.layers, self.layer_bytes))
        part: torch.Tensor = layers[:, :, offset : offset + math.prod(shape) * dtype.itemsize].view(dtype)
        return part.view(*part.shape[:2], *shape).transpose(0, 1)


def token_stride(sides: Sequence[Record], state: Record, page_size: int) -> int:
    return max(_aligned(cdiv(state.num_bytes, page_size)), *(side.num_bytes for side in sides))


def waste(sides: Sequence[Record], state: Record, page_size: int) -> list[float]:
    """The share of a block that goes unused, for each side and then for a state."""
    stride = token_stride(sides, state, page_size)
    return [*(1 - side.payload_bytes / stride for side in sides), 1 - state.payload_bytes / (stride * page_size)]


def best_page_size(sides: Sequence[Record], state: Record, multiple: int) -> int:
    """Below the size at which a page is as big as a state, pages waste; above it, states do."""
    even = state.num_bytes // (max(side.num_bytes for side in sides) * multiple)
    candidates = [count * multiple for count in range(max(even - 64, 1), even + 2)]
    return min(candidates, key=lambda page_size: sum(waste(sides, state, page_size)))
