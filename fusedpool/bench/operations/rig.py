"""Prepares the process for timing, and chooses the baseline."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import torch

from fusedpool.bench.operations.compare import Rig
from fusedpool.bench.operations.plain import PlainAllocator
from fusedpool.profiles.timing import Effort
from fusedpool.sglang.startup import status


def why_no_stock() -> str | None:
    """Why SGLang cannot be the baseline here, or None if it can."""
    if (version := status.sglang_version()) is None:
        return "SGLang is not installed"
    if reason := status.untested(version):  # The baseline follows the same scheduler as the plugin.
        return reason
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            importlib.import_module("fusedpool.bench.operations.stock")
    except Exception as error:  # SGLang loads native libraries, which fail in many ways.
        return f"SGLang {version} does not import: {type(error).__name__}: {error}"
    return None


@contextmanager
def open_rig(device: torch.device, backend: str, effort: Effort, *, stock: bool) -> Iterator[Rig]:
    """Against stock SGLang, or else the plain baseline."""
    if device.type != "cpu":
        torch.cuda.set_device(device)  # Events and stock's Triton launches go to the current GPU.
    if stock:
        from fusedpool.bench.operations.stock import StockAllocator, serving_on

        with serving_on(device):
            yield Rig(device, backend, "sglang", StockAllocator, effort)
    else:
        yield Rig(device, backend, "plain", PlainAllocator, effort)
