"""Torch forms of the SGLang kernels that most steps launch. Triton's interpreter is slow, and empties the CPU's caches.

Each takes all of its kernel's arguments in order, and leaves the same values. Their time is billed to nobody.
"""

import ctypes
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _positions(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each position of all the ranges, and which range it is in."""
    counts = (ends - starts).long()
    owners = torch.repeat_interleave(counts)
    return torch.arange(len(owners)) + (starts - counts.cumsum(0) + counts)[owners], owners


def _new_slots(starts: Tensor, ends: Tensor, last_slots: Tensor, free_pages: Tensor, page_size: int) -> Tensor:
    positions, owners = _positions(starts, ends)
    slots = last_slots[owners] + 1 + positions - starts[owners]
    fresh = positions - positions % page_size >= starts[owners]
    taken = (positions % page_size == 0).cumsum(0) - 1
    slots[fresh] = free_pages[taken[fresh]] * page_size + positions[fresh] % page_size
    return slots


def alloc_extend_kernel(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, page_size: int
) -> None:
    slots = _new_slots(starts, ends, last_slots, free_pages, page_size)
    out[: len(slots)] = slots


def alloc_decode_kernel(
    lens: Tensor,
    last_slots: Tensor,
    free_pages: Tensor,
    out: Tensor,
    page_size: int,
    window_pages: Tensor,
    mapping: Tensor,
    rows: Tensor,
    table: Tensor,
    _: int,
    writes_table: bool,
    has_window: bool,
) -> None:
    if writes_table:
        last_slots = table[rows, lens - 2].long()
    alloc_extend_kernel(lens - 1, lens, last_slots, free_pages, out, page_size)
    if writes_table:
        table[rows, lens - 1] = out.int()
    if has_window:
        mapping[out] = _new_slots(lens - 1, lens, mapping[last_slots], window_pages, page_size)


def assign_req_to_token_pool(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, *_: int) -> None:
    positions, owners = _positions(starts, ends)
    table[rows[owners], positions] = slots[: len(owners)].to(table.dtype)


def write_req_to_token_pool_triton(
    table: Tensor, rows: Tensor, prefixes: Tensor, starts: Tensor, ends: Tensor, _: Tensor, slots: Tensor, width: int
) -> None:
    for row, address, count in zip(rows.tolist(), prefixes.tolist(), starts.tolist(), strict=True):
        if address and count:
            table[row, :count] = torch.frombuffer((ctypes.c_int64 * count).from_address(address), dtype=torch.int64)
    assign_req_to_token_pool(rows, table, starts, ends, slots, width)


def _bind_zero_pages_kernel(
    _: Tensor,
    virtual: Tensor,
    pages: Tensor,
    out: Tensor,
    to_physical: Tensor,
    to_virtual: Tensor,
    first: int,
    *rest: int,
) -> None:
    """The pages are not zeroed here, since only the model reads their bytes."""
    _page_words, pages_given, *_sizes = rest
    if not pages_given:
        pages = torch.arange(first, first + len(virtual), out=out)
    to_physical[virtual], to_virtual[pages] = pages.long(), virtual.long()


def get_and_clear_swa_pages_kernel(
    slots: Tensor, mapping: Tensor, pages: Tensor, mapped: Tensor, valid: Tensor, *sizes: int
) -> None:
    """The check that SGLang's debug mode asks for is left out."""
    page_size, peers = sizes[2], mapping[slots]
    pages[:], mapped[:] = peers // page_size, peers > 0
    mapping[(slots - slots % page_size)[:, None] + torch.arange(page_size)] = 0


def get_last_loc_kernel(table: Tensor, rows: Tensor, lens: Tensor, out: Tensor, *_: int) -> None:
    out[:] = torch.where(lens > 0, table[rows, lens - 1], -1)


def bind_inplace_kernel(virtual: Tensor, pages: Tensor, to_physical: Tensor, to_virtual: Tensor, *_: int) -> None:
    to_physical[virtual], to_virtual[pages] = pages, virtual


def free_unbind_inplace_kernel(virtual: Tensor, to_physical: Tensor, to_virtual: Tensor, out: Tensor, *_: int) -> None:
    out[:] = to_physical[virtual]
    to_physical[virtual] = to_virtual[out[out >= 0]] = -1


def translate_token_ids_kernel(slots: Tensor, to_physical: Tensor, out: Tensor, count: int, *sizes: int) -> None:
    width, num_pages, *_, page_size, num_ranks, rank, _, _ = sizes
    pages, offsets = slots // num_ranks // page_size, slots // num_ranks % page_size
    known = (slots >= 0) & (slots % num_ranks == rank) & (pages < num_pages)
    physical = (to_physical[pages * known] * page_size + offsets).clamp(min=0) * known
    if out.ndim == 1:
        out[:count], out[count:width] = physical, 0
    else:
        out[:] = physical


def _gather_rows_kernel(rows: Tensor, *rest: Any) -> None:
    *buffers, has_fourth, _ = rest  # a source, a target and a width for each
    for first in range(0, 12 if has_fourth else 9, 3):
        source, target, _ = buffers[first : first + 3]
        target[:] = source[rows]


def compute_position_kernel(*_: object) -> None:
    """Nothing is written, since only the model reads positions."""


_STAND_INS: dict[str, Callable[..., None]] = {
    kernel.__name__: kernel
    for kernel in (
        _bind_zero_pages_kernel,
        alloc_extend_kernel,
        alloc_decode_kernel,
        write_req_to_token_pool_triton,
        assign_req_to_token_pool,
        get_and_clear_swa_pages_kernel,
        get_last_loc_kernel,
        bind_inplace_kernel,
        free_unbind_inplace_kernel,
        translate_token_ids_kernel,
        _gather_rows_kernel,
        compute_position_kernel,
    )
}
_signature = cache(inspect.signature)


def stand_in_for(kernel: Any) -> Callable[..., None] | None:
    """A function that takes the same arguments as `kernel[grid]`, or None if this kernel has no stand-in."""
    if (stand_in := _STAND_INS.get(kernel.fn.__name__)) is None:
        return None

    def launch(*args: Any, **kwargs: Any) -> None:
        bound = _signature(kernel.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        stand_in(*bound.args)

    return launch
