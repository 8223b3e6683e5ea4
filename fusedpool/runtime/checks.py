"""Checks what callers pass, before anything changes. Kernels trust whatever has come through here.

The native module reads plain tensors, lists and arrays by itself, and calls these for all else.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from fusedpool.kernels.layout import MAX_ITEMS
from fusedpool.kernels.ops import Index, Table

HostInts: TypeAlias = Sequence[int] | npt.NDArray[np.integer[Any]] | torch.Tensor
MAX_ROWS = 1 << 24  # of one call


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


def check_tensor(name: str, tensor: torch.Tensor, device: torch.device) -> int:
    """The address of a dense tensor on `device`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'a nested one' if tensor.is_nested else tensor.layout}")
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # as inside `vmap`
        address = 0
    if not address and tensor.numel() and not tensor.is_meta:
        raise ValueError(f"{name} has no memory behind it")
    return address


def describe_table(table: torch.Tensor, device: torch.device) -> Table:
    address = check_tensor("table", table, device)
    if table.dtype is not torch.int32:
        raise TypeError(f"table must be int32, not {table.dtype}")
    if table.ndim != 2:
        raise ValueError(f"table must be [max_requests, max_len], not {list(table.shape)}")
    return Table(address, table.stride(0) * 4, table.stride(1) * 4, *table.shape)


def describe_vector(name: str, tensor: torch.Tensor, device: torch.device) -> tuple[Index, int, torch.Tensor]:
    """Also its length, and the flat tensor that it points into. Only a view that cannot be flattened is copied."""
    check_tensor(name, tensor, device)
    count = tensor.numel()
    if tensor.dtype not in (torch.int64, torch.int32) and count:
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if count > MAX_ITEMS:
        raise ValueError(f"{name} has {count} entries; the limit is {MAX_ITEMS}")
    flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
    stride = flat.stride(0) * 8 + 1 if flat.dtype is torch.int64 else flat.stride(0) * 4
    return Index(flat.data_ptr(), stride), count, flat


def list_of_ints(name: str, values: Any) -> list[int]:
    if isinstance(values, torch.Tensor):
        if not values.is_cpu:
            raise TypeError(f"{name} must be an integer tensor on the host, where it is read")
        check_tensor(name, values, values.device)
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must have one dimension, not {values.ndim}")
    if isinstance(values, str | dict) or not (hasattr(values, "__len__") and hasattr(values, "__getitem__")):
        raise TypeError(f"{name} must be a list, numpy array or CPU tensor, not {type(values).__name__}")
    if isinstance(values, np.ndarray) and len(values) and not (values.dtype.kind in "iu" and values.dtype.isnative):
        raise TypeError(f"{name} must hold native integers, not {values.dtype}")
    if len(values) > MAX_ROWS:
        raise ValueError(f"{name} has {len(values)} entries; the limit is {MAX_ROWS}")
    items = values.tolist() if hasattr(values, "tolist") else list(values)
    return [check_count(f"{name}[{k}]", item, -(1 << 63), (1 << 63) - 1) for k, item in enumerate(items)]
