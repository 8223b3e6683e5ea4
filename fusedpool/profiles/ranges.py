"""Opens a range named `fusedpool.<operation>`, with the call's size, in every profiler that may be listening."""

import inspect
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from fusedpool.profiles.sinks import open_sinks
from fusedpool.profiles.timeline import PREFIX

Result = TypeVar("Result")

SWITCH = "FUSEDPOOL_PROFILE"
_SIZE_PARAMETERS = {"rows", "slots", "last_slots", "tensors", "n", "num_tokens", "num_slots"}

# How many reasons there are to open ranges: the variable, and each `profile_ranges` block that is running.
active = int(os.environ.get(SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"))
_switching = threading.Lock()


@contextmanager
def profile_ranges() -> Iterator[None]:
    """Within the block, every pool operation on any thread is a named range in NVTX, ROCTx and `torch.profiler`."""
    global active
    with _switching:
        active += 1
    try:
        yield
    finally:
        with _switching:
            active -= 1


def within(operation: str, sized: object, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call `function` inside a range whose size is that of `sized`, if ranges are on."""
    if not active:
        return function(*args, **kwargs)
    name, size = PREFIX + operation, _size_of(sized)
    closers = []
    try:
        for sink in open_sinks():
            closers.append(sink(name, size))
        return function(*args, **kwargs)
    finally:
        for close in reversed(closers):
            close()


def ranged(operation: str, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, inside a range that is sized by its rows, slots or tokens."""
    parameters = inspect.signature(function).parameters
    index, keyword = next(((n, name) for n, name in enumerate(parameters) if name in _SIZE_PARAMETERS), (-1, ""))

    def call(*args: Any, **kwargs: Any) -> Result:
        sized = args[index] if 0 <= index < len(args) else kwargs.get(keyword)
        return within(operation, sized, function, *args, **kwargs)

    return call


def _size_of(value: Any) -> int | None:
    """The length or value of an unchecked argument. This never raises, uses up an iterator or reads from a device."""
    if isinstance(value, torch.Tensor):
        return value.numel()
    try:
        size = len(value) if isinstance(value, Sized) else operator.index(value)
    except (TypeError, OverflowError):
        return None
    return size if 0 <= size < 1 << 63 else None
