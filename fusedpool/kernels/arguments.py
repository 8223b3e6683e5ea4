"""Checks what callers pass, before anything changes. Kernels trust whatever has come through here.

The planner in `host/` reads the host sequences, and vouches for plain tensors. Every other tensor is checked here.
"""

import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from fusedpool.kernels import _planner
from fusedpool.kernels.layout import MAX_ITEMS

HostInts: TypeAlias = Sequence[int] | npt.NDArray[np.integer[Any]] | torch.Tensor
Copies: TypeAlias = tuple[torch.Tensor | None, ...]
TableWords: TypeAlias = tuple[int, ...]  # a table's address, steps in bytes and shape; empty for no table

_INDEX_TYPES = (torch.int64, torch.int32)
EXTEND, DECODE, RELEASE, EVICT, APPEND = range(5)
_COPY_NAMES = (
    ("rows_device", "old_lens_device", "new_lens_device", "window_starts_device"),
    ("rows_device", "new_lens_device"),
    ("rows_device", "starts_device", "ends_device"),
    ("rows_device", "starts_device", "ends_device"),
    ("last_slots", "old_lens_device", "new_lens_device", "window_starts_device"),
)


class Batch(NamedTuple):
    """A checked batch of table rows, with the host's count of what it takes or frees."""

    table: TableWords
    packed: bytes  # int32 columns, end to end: the rows, then each bound
    num_rows: int
    num_tokens: int
    num_pages: int
    num_peers: int


class Step(NamedTuple):
    """The three checked batches of a fused step."""

    table: TableWords
    packed: bytes  # int32 columns: the rows, starts and ends to release, the same to evict, the rows and new lengths
    released_rows: int
    released_pages: int
    evicted_rows: int
    evicted_pages: int
    num_rows: int
    num_pages: int
    freed_peers: int  # those that the host can count
    in_doubt: int  # 1 if the release may free more peers than that


class Segments(NamedTuple):
    """Checked runs of slots."""

    tensors: Sequence[torch.Tensor]
    packed: bytes  # int64, for each: the address and step of its pages' first slots, and how many those are
    num_pages: int


class StateRows(NamedTuple):
    """Checked rows of a state pool, each named once."""

    packed: bytes  # int32
    bits: bytes  # what the host's mirror says of each
    num_rows: int
    copy: torch.Tensor | None


_new = tuple.__new__  # A named tuple's own constructor is a Python function, which every call would pay for.


def check_table(table: torch.Tensor, device: torch.device) -> TableWords:
    address = check_tensor("table", table, device)
    if table.dtype is not torch.int32:
        raise TypeError(f"table must be int32, not {table.dtype}")
    try:
        (row_stride, column_stride), (num_rows, width) = table.stride(), table.shape
    except ValueError:
        raise ValueError(f"table must be [max_requests, max_len], not {list(table.shape)}") from None
    return address, row_stride * 4, column_stride * 4, num_rows, width


def plan_batch(
    verb: int,
    page_size: int,
    device: torch.device,
    table: torch.Tensor,
    rows: HostInts,
    first: HostInts,
    second: HostInts | None,
    window: HostInts | None,
    copies: Copies,
) -> Batch:
    words = _planner.table_words(table, device) or check_table(table, device)
    batch = _planner.plan(Batch, verb, page_size, words, rows, first, second, window)
    if not _planner.are_copies(copies, device, batch.num_rows):
        _check_copies(_COPY_NAMES[verb], copies, device, batch.num_rows)
    return batch


def plan_append(
    page_size: int,
    device: torch.device,
    old_lens: HostInts,
    new_lens: HostInts,
    window: HostInts | None,
    copies: Copies,
) -> Batch:
    """An extend with no table. The rows' last slots lead `copies`, in place of the rows."""
    batch = _planner.plan(Batch, APPEND, page_size, (), old_lens, old_lens, new_lens, window)
    if copies[0] is None:
        raise TypeError("last_slots must be a tensor, not None")
    if not _planner.are_copies(copies, device, batch.num_rows):
        _check_copies(_COPY_NAMES[APPEND], copies, device, batch.num_rows)
    return batch


def plan_step(
    windowed: bool,
    page_size: int,
    device: torch.device,
    table: torch.Tensor,
    rows: HostInts,
    new_lens: HostInts,
    release: Sequence[HostInts] | None,
    evict: Sequence[HostInts] | None,
) -> Step:
    words = _planner.table_words(table, device) or check_table(table, device)
    return _planner.plan_step(Step, windowed, page_size, words, rows, new_lens, release, evict)


def plan_segments(tensors: Iterable[torch.Tensor], page_size: int, device: torch.device) -> Segments:
    if isinstance(tensors, torch.Tensor):
        raise TypeError("free_segments takes a list of tensors; wrap a single run as [run]")
    segments = tuple(tensors)
    planned = _planner.plan_segments(segments, device, page_size)
    if planned is None:
        segments = tuple(check_index("each segment", tensor, device) for tensor in segments)
        runs = array("q")
        for segment in segments:
            runs.extend((*index_words(segment, page_size), -(-segment.numel() // page_size)))
        planned = runs.tobytes(), sum(runs[2::3])
    check_count("the number of pages in one call", planned[1], 0, MAX_ITEMS)
    return _new(Segments, (segments, *planned))


def plan_rows(
    mirror: bytearray, device: torch.device, rows: HostInts, copy: torch.Tensor | None, distinct: bool
) -> StateRows:
    """Unless `distinct`, a row may be named twice."""
    packed, num_named, bits = _planner.plan_rows(mirror, rows, distinct)
    if copy is not None and not _planner.are_copies((copy,), device, num_named):
        _check_copies(("rows_device",), (copy,), device, num_named)
    return _new(StateRows, (packed, bits, len(bits), copy if len(bits) == num_named else None))


def check_tensor(name: str, tensor: torch.Tensor, device: torch.device) -> int:
    """The address of a dense tensor on `device`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    return check_memory(name, tensor)


def check_memory(name: str, tensor: torch.Tensor) -> int:
    """The address of a dense tensor, on any device."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'a nested one' if tensor.is_nested else tensor.layout}")
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # as inside `vmap`
        address = 0
    if address in (0, tensor.storage_offset() * tensor.itemsize) and tensor.numel() and not tensor.is_meta:
        raise ValueError(f"{name} has no memory behind it")
    return address


def check_index(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` as a vector of int32 or int64. Only a view that cannot be flattened is copied."""
    if _planner.is_index(tensor, device):
        return tensor
    check_tensor(name, tensor, device)
    count = tensor.numel()
    if tensor.dtype not in _INDEX_TYPES and count:
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if count > MAX_ITEMS:
        raise ValueError(f"{name} has {count} entries; the limit is {MAX_ITEMS}")
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def index_words(vector: torch.Tensor, every: int = 1) -> tuple[int, int]:
    """The address of `vector[::every]` and its step in bytes, whose bit 0 says int64."""
    step = vector.stride()[0] * every
    return vector.data_ptr(), step * 8 + 1 if vector.dtype is torch.int64 else step * 4


def _check_copies(names: Sequence[str], copies: Copies, device: torch.device, num_rows: int) -> None:
    for name, copy in zip(names, copies, strict=False):
        if copy is not None and (check_index(name, copy, device) is not copy or copy.numel() != num_rows):
            raise ValueError(f"{name} must have shape [{num_rows}], like the host sequences, not {list(copy.shape)}")


def check_count(name: str, value: int, least: int = 0, most: int | None = None) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = operator.index(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most}, not {value}")
    return value
