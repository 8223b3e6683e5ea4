"""Reports torch's launches, copies and host syncs as a GPU server would have them, even where the code runs on a CPU.

A tensor is on the device if it was made on, or sent to, the server's device, or was computed from one that was. On a
CPU, that device is `cpu` too, so it is told from the host by identity. Code that means the host spells out "cpu", which
Python interns. The server's name for its own device is made at run time, and is another object.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusedpool.runtime.device import resolve_device

LAUNCH, UPLOAD, DOWNLOAD, SYNC = WORK = "launches", "uploads", "downloads", "syncs"
Note = Callable[[str, str], None]  # (the kind of work, the operator)

NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "record_stream", "is_pinned"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive", "equal", "bincount"}
_HOST = torch.device("cpu")  # what a host tensor gives as its device
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}


def on_device(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return not tensor.is_cpu or hasattr(tensor.untyped_storage(), "on_device")


def place_on_device(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().on_device = True  # type: ignore[attr-defined]
    return tensor


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def waits(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the host needs a value from this operator, or the size of its result, before it can go on."""
    if name in INDEXING:
        return any(index.dtype is torch.bool for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


def _note_copy(note: Note, name: str, args: Any, kwargs: Any, *, to_device: bool) -> None:
    note(UPLOAD if to_device else DOWNLOAD, name)
    if not kwargs.get("non_blocking", any(arg is True for arg in args)):
        note(SYNC, name)


class Transfers(TorchFunctionMode):
    """Sees the calls that name a device, and those that read a tensor without PyTorch's dispatcher."""

    def __init__(self, note: Note, *, on_cpu: bool) -> None:
        super().__init__()
        self._note, self._on_cpu = note, on_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._on_cpu and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if name == "__get__":
            return self._attribute(func, args[0])
        if func is torch.device:
            # `resolve_device` spells out "cpu" too, but what it returns is the device of a pool.
            for_pool = sys._getframe(1).f_globals["__name__"] == resolve_device.__module__
            return func(*args, **kwargs) if for_pool or not args or self._means_device(args[0]) else _HOST
        if name in ("to", "cpu") and isinstance(args[0], torch.Tensor):
            named = (arg for arg in args[1:] if isinstance(arg, str | torch.device | torch.Tensor))
            target = _HOST if name == "cpu" else kwargs.get("device", next(named, None))
            if target is not None and self._means_device(target) != on_device(args[0]):
                return self._copy(func, args, kwargs, to_device=self._means_device(target))
        elif name in ("tolist", "numpy") and on_device(args[0]):
            self._note(DOWNLOAD, name)
            self._note(SYNC, name)
        elif (device := kwargs.get("device", args[0] if name == "new_tensor" else None)) is not None:
            return self._make(func, args, kwargs, on_the_device=self._means_device(device))
        return func(*args, **kwargs)

    def _means_device(self, device: Any) -> bool:
        if isinstance(device, torch.Tensor):
            return on_device(device)
        if self._on_cpu:
            return device is not _HOST and device is not sys.intern("cpu")
        return not str(device).startswith("cpu")

    def _attribute(self, getter: Any, tensor: torch.Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name == "device" and not on_device(tensor):
            return _HOST
        return getter(tensor)

    def _copy(self, func: Any, args: Any, kwargs: Any, *, to_device: bool) -> torch.Tensor:
        with _disable_current_modes():
            copy: torch.Tensor = func(*args, **kwargs).clone()
        if copy.numel():
            _note_copy(self._note, func.__name__, args, kwargs, to_device=to_device)
        return place_on_device(copy) if to_device else copy

    def _make(self, func: Any, args: Any, kwargs: Any, *, on_the_device: bool) -> Any:
        name = func.__name__
        if name == "as_tensor" and isinstance(args[0], torch.Tensor) and on_device(args[0]) == on_the_device:
            return func(*args, **kwargs)
        if name in _FROM_PYTHON and on_the_device:
            return self._copy(func, args, kwargs, to_device=True)
        with _disable_current_modes():
            made = func(*args, **kwargs)
        if on_the_device and isinstance(made, torch.Tensor):
            place_on_device(made)
            if made.numel() and name not in NO_KERNEL:
                self._note(LAUNCH, name)
        return made


class Operators(TorchDispatchMode):
    """An operator on device memory is one launch, unless it makes a view, allocates, or copies across the bus."""

    def __init__(self, note: Note) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        inputs, outputs = list(tensors_in([*args, *kwargs.values()])), list(tensors_in([result]))
        if func.is_view or not any(map(on_device, inputs + outputs)):
            return result
        if name == "copy_" and on_device(args[0]) != on_device(args[1]) and (args[1].ndim or on_device(args[1])):
            _note_copy(self._note, name, args, kwargs, to_device=on_device(args[0]))
            return result
        for output in outputs:
            if not any(output is tensor for tensor in inputs):
                place_on_device(output)
        if name == "_local_scalar_dense":
            self._note(DOWNLOAD, "item")
            self._note(SYNC, "item")
        elif name not in NO_KERNEL and any(tensor.numel() for tensor in outputs or inputs):
            self._note(LAUNCH, name)
            from_host = [tensor for tensor in inputs if not on_device(tensor)] if name in INDEXING else []
            for _ in from_host:  # An index or a value from the host goes up first, and the host waits for that.
                self._note(UPLOAD, name)
            if from_host or waits(name, args, kwargs):
                self._note(SYNC, name)
        return result
