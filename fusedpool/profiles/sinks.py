"""Where ranges go. A sink opens one range, given its name and size, and returns what closes it."""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch._C import _autograd

from fusedpool.profiles.parts import collect_before_each_kill
from fusedpool.profiles.recorder import FOLDER_VARIABLE, Recorder
from fusedpool.profiles.timeline import label

Close = Callable[[], object]
Sink = Callable[[str, int | None], Close]

NVTX_DOMAIN = "fusedpool"
ROCTX_LIBRARY = "librocprofiler-sdk-roctx.so"
_found: dict[str, tuple[Sink, ...]] = {}

# At import, since the process that kills a server's workers opens no range itself.
if _folder := os.environ.get(FOLDER_VARIABLE):
    collect_before_each_kill(Path(_folder))


def open_sinks() -> tuple[Sink, ...]:
    """The sinks, outermost first. They are found at the first range, so a process that opens none loads nothing."""
    if not _found:
        folder = os.environ.get(FOLDER_VARIABLE)
        sinks = [Recorder(Path(folder)).hold if folder else None, _torch_profiler, _roctx(), _nvtx()]
        # Of threads that race to here, all use the first one's recorder; `functools.cache` would give each its own.
        _found.setdefault("sinks", tuple(sink for sink in sinks if sink is not None))
    return _found["sinks"]


def rocm_root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def _torch_profiler(name: str, size: int | None) -> Close:
    if not torch.autograd.profiler._is_profiler_enabled:
        return _nothing
    # The public `record_function` takes only a string, whose value a trace leaves out.
    handle = _autograd._record_function_with_args_enter(name, *(() if size is None else (size,)))
    return partial(_autograd._record_function_with_args_exit, handle)


def _nothing() -> None:
    """Closes a range that nobody was listening for."""


def _nvtx() -> Sink | None:
    if torch.version.hip:
        return None
    try:
        from nvtx import get_domain, pop_range, push_range  # Releases with no `get_domain` may take no payload.
    except ImportError:
        return _torch_nvtx if torch.version.cuda else None
    get_domain(NVTX_DOMAIN)  # NVTX attaches to its tool here, and not inside the first range.
    close = partial(pop_range, NVTX_DOMAIN)

    def push(name: str, size: int | None) -> Close:
        push_range(name, domain=NVTX_DOMAIN, payload=size)
        return close

    return push


def _torch_nvtx(name: str, size: int | None) -> Close:
    torch.cuda.nvtx.range_push(label(name, size))
    return torch.cuda.nvtx.range_pop


def _roctx() -> Sink | None:
    for path in (ROCTX_LIBRARY, f"{ROCTX_LIBRARY}.1", str(rocm_root() / "lib" / ROCTX_LIBRARY)):
        try:
            library = ctypes.PyDLL(path)  # Keeps the GIL: giving it up at each range would change what is measured.
            push_range, pop_range = library.roctxRangePushA, library.roctxRangePop
            break
        except (OSError, AttributeError):
            continue
    else:
        if torch.version.hip:
            message = f"{ROCTX_LIBRARY} was not found, so rocprofv3 will show no fusedpool ranges"
            warnings.warn(f"{message}; install ROCm's rocprofiler-sdk, or set ROCM_PATH", stacklevel=1)
        return None
    push_range.argtypes, pop_range.argtypes = [ctypes.c_char_p], []

    def push(name: str, size: int | None) -> Close:
        push_range(label(name, size).encode())
        return pop_range

    return push
