"""Stands in for the CUDA runtime, so that a `GpuDevice` runs its Python on a CPU."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from fusedpool.runtime import device


def install(replace: Callable[[object, str, object], object]) -> None:
    """`replace(owner, name, stand_in)` puts each stand-in in its place. torch's CPU streams serve as the GPU's."""
    runtime = SimpleNamespace(
        current_stream=torch.cpu.current_stream, current_device=lambda: None, is_current_stream_capturing=bool
    )
    replace(device, "cuda", runtime)
    replace(device, "_pinned", lambda count, dtype=torch.uint8: torch.empty(count, dtype=dtype, device="cpu"))
    replace(torch.cpu.Stream, "cuda_stream", property(id))
    replace(torch._C, "_cuda_getCurrentRawStream", lambda index: id(torch.cpu._current_stream))
