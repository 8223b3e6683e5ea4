# Private: these trust their callers for all that a user does not pass. The C++ is in native/.
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusedpool.kernels.ops import Index, Segments
from fusedpool.runtime.checks import HostInts
from fusedpool.runtime.device import Device

EXTEND: int
DECODE: int
RELEASE: int
EVICT: int
APPEND: int

def plan(
    device: Device, page_size: int, windowed: bool, table: torch.Tensor | None, row_ends: object, /, *parts: Any
) -> tuple[Any, ...]:
    """Check and count each part, and upload in one copy the columns that the device lacks: the Table, and a Batch each.

    A part is one of the constants above, a host sequence for each of that verb's columns, and then their device copies.
    Any part but the last may be None. `row_ends` is a `RowEnds` that is to watch the call, or None.
    """

def plan_segments(device: Device, page_size: int, tensors: Iterable[torch.Tensor], /) -> tuple[Segments, object]:
    """The same for runs of slots. Keep the second value until the launch."""

def read_rows(rows: HostInts, max_rows: int, distinct: bool, /) -> bytes:
    """Check a state pool's rows, and give them as int64. Unless they must be `distinct`, repeats are dropped."""

def vector(device: Device, name: str, tensor: torch.Tensor, /) -> tuple[Index, int, torch.Tensor]:
    """As `checks.describe_vector`."""

def buffer_key(device: Device, buffers: Sequence[torch.Tensor], /) -> bytes | None:
    """Bytes that differ if any buffer's address, type, shape or strides do. None unless all are plain tensors."""

def add_one(lens: HostInts, address: int, /) -> None:
    """Write each of `lens`, plus 1, as int64 from `address` on."""

def find_multiples(lens: HostInts, ahead: int, step: int, /) -> list[int]:
    """The indices of the lengths that are a multiple of `step` once they have grown by `ahead`."""

def find_reached(lens: HostInts, rows: HostInts, limits: HostInts, /) -> list[int]:
    """Each index `k` at which `lens[k] >= limits[rows[k]]`."""

def pack_words(args: tuple[Any, ...], /) -> bytes: ...
def address_of(packed: bytes, /) -> int: ...
def copy_to(address: int, packed: bytes, /) -> None: ...
def host() -> tuple[str, int]:
    """The compiler that built this, and whether the CPU has AVX2."""

# For each operation there is also launch_NAME(blocks, args), which runs it on the host.
