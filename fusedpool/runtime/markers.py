"""Writes a marker to slots of many buffers, and checks it, each in one launch."""

import numbers
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

import torch

from fusedpool.kernels import ops
from fusedpool.profiles import ranges
from fusedpool.runtime._native import vector
from fusedpool.runtime.backends import BackendChoice, open_backend
from fusedpool.runtime.buffers import layout_of
from fusedpool.runtime.checks import check_tensor
from fusedpool.runtime.device import Device, open_device, reserve_capture_staging, resolve_device
from fusedpool.runtime.launcher import Launcher

MARKER_OPERATIONS = ("fill_slots", "count_mismatches")
Buffers = torch.Tensor | Sequence[torch.Tensor]


def fill_slots(
    buffers: Buffers,
    slots: torch.Tensor,
    marker: float | torch.Tensor,
    dim: int = 0,
    *,
    backend: BackendChoice = "auto",
) -> None:
    """Write `marker` to `slots` along `dim` of every buffer, in place.

    `marker` is a number, or a tensor with one value per entry of `slots`. Negative slots and slots past a buffer are
    skipped.
    """
    ranges.within("fill_slots", slots, _visit, ops.fill_slots, buffers, slots, marker, dim, backend)


def count_mismatches(
    buffers: Buffers,
    slots: torch.Tensor,
    marker: float | torch.Tensor,
    dim: int = 0,
    *,
    backend: BackendChoice = "auto",
) -> torch.Tensor:
    """How many elements of `slots` differ from `marker`, bit for bit, as a scalar tensor on the device.

    Negative slots are skipped. Every element of a slot past a buffer counts.
    """
    words = ranges.within("count_mismatches", slots, _visit, ops.count_mismatches, buffers, slots, marker, dim, backend)
    return words.view(torch.int64)[0]


def warm_up(device: str | torch.device = "cpu", *, backend: BackendChoice = "auto") -> None:
    """Compile the marker kernels for `device`. Call it before serving, and before capturing them in a CUDA graph."""
    resolved = resolve_device(device)
    _launcher(backend, resolved)
    if resolved.type == "cuda":
        reserve_capture_staging()


def check_markers(device: Device, backend: BackendChoice, *, only: Collection[str] = MARKER_OPERATIONS) -> str | None:
    """The start-up check of both kernels: None if they do what torch does, and else which does not."""
    num_slots = 36 if device.torch_device.type == "cpu" else 2100  # Triton's interpreter is slow.
    buffer = torch.ones(2, num_slots, 72, device=device.torch_device)[:, :, 8:]  # with gaps, as a unified pool's views
    slots = torch.arange(-1, num_slots + 1, device=device.torch_device)  # The first and the last lie outside it.
    expected = buffer.index_fill(1, slots[3::3], 2.5)
    fill_slots(buffer, slots[::3], 2.5, dim=1, backend=backend)
    if not torch.equal(buffer, expected):
        return "fill_slots differs from the reference"
    if count_mismatches(buffer, slots, 2.5, dim=1, backend=backend) != (expected != 2.5).sum() + expected[:, 0].numel():
        return "count_mismatches differs from the reference"
    return None


@cache
def _launcher(backend: BackendChoice, device: torch.device) -> Launcher:
    return open_backend(backend, open_device(device), MARKER_OPERATIONS, check_markers)


def _visit(
    op: ops.Operation,
    buffers: Buffers,
    slots: torch.Tensor,
    marker: float | torch.Tensor,
    dim: int,
    backend: BackendChoice,
) -> torch.Tensor:
    """Returns the upload, whose first word is the count of mismatches."""
    if isinstance(buffers, torch.Tensor):
        buffers = (buffers,)
    elif not isinstance(buffers, list | tuple):
        raise TypeError(f"buffers must be a tensor or a list of tensors, not {type(buffers).__name__}")
    if not isinstance(slots, torch.Tensor):
        raise TypeError(f"slots must be a tensor, not {type(slots).__name__}")
    if type(dim) is not int:
        raise TypeError(f"dim must be an integer, not {type(dim).__name__}")
    launcher = _launcher(backend, slots.device)
    index, count, slots = vector(launcher.device, "slots", slots)
    layout = layout_of(buffers, dim, launcher.device)
    markers = {dtype: _marker_as(dtype, marker, slots) for dtype in layout.records}
    words = launcher.device.to_tensor(layout.pack(markers))
    if count and layout.num_records:
        total = (words.data_ptr(),) if op is ops.count_mismatches else ()
        launcher.launch(op, layout.weights, (words.data_ptr() + 8, layout.num_records, index, count, *total))
    return words


def _marker_as(dtype: torch.dtype, marker: float | torch.Tensor, slots: torch.Tensor) -> torch.Tensor | int:
    if isinstance(marker, torch.Tensor):
        check_tensor("marker, like slots,", marker, slots.device)
        if marker.ndim and marker.numel() != slots.numel():
            raise ValueError(f"marker has {marker.numel()} values for {slots.numel()} slots")
        marker = marker.resolve_conj().resolve_neg()  # Kernels read bits, and would miss a lazy sign.
        if marker.dtype is dtype and marker.ndim == 1:
            return marker
        return marker.detach().to(dtype).reshape(-1).expand(slots.numel())
    if isinstance(marker, int | numbers.Integral):
        return _number_bits(dtype, int(marker))
    if isinstance(marker, numbers.Real):
        return _number_bits(dtype, float(marker).hex())  # As a key, a float would confuse 0.0 with -0.0.
    raise TypeError(f"marker must be a number or a tensor, not {type(marker).__name__}")


@lru_cache(maxsize=1024)
def _number_bits(dtype: torch.dtype, key: int | str) -> int:
    marker = float.fromhex(key) if isinstance(key, str) else key
    try:
        value = torch.full((), marker, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError, TypeError) as error:
        raise ValueError(f"marker {marker} does not fit in {dtype}") from error
    return int.from_bytes(value.reshape(1).view(torch.uint8).tolist(), "little", signed=True)
