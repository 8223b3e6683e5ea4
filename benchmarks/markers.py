"""The marker functions, beside the loops over buffers that one would write in PyTorch."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fusedpool.bench.operations.allocator import Snapshot
from fusedpool.bench.operations.compare import Case, Rig, Trial
from fusedpool.profiles.timing import Call, Calls
from fusedpool.runtime import markers
from fusedpool.runtime.backends import open_backend
from fusedpool.runtime.device import open_device

NUM_BUFFERS = 64
NUM_SLOTS = 32
BUFFER_SHAPE = (256, 64)  # slots, float16 elements
MARKER = 7


class _Buffers:
    """Every other one of `slots` starts marked, so a fill and a count both have something to do."""

    def __init__(self, device: torch.device) -> None:
        self._block = torch.zeros(NUM_BUFFERS, *BUFFER_SHAPE, dtype=torch.float16, device=device)
        self.buffers = list(self._block)
        order = torch.randperm(BUFFER_SHAPE[0], generator=torch.Generator().manual_seed(0))
        self.slots = order[:NUM_SLOTS].to(device)
        self.marker = torch.full((), MARKER, dtype=torch.float16, device=device)  # A number would be a blocking copy.
        self._block.index_fill_(1, self.slots[::2], MARKER)

    def calls(self, call: Call) -> Calls:
        while True:
            yield call
            self._block.index_fill_(1, self.slots[1::2], 0)

    def snapshot(self) -> Snapshot:
        return {"buffers": self._block.clone()}


def fill_slots(rig: Rig) -> tuple[Trial, Trial]:
    def loop(held: _Buffers) -> None:
        for buffer in held.buffers:
            buffer.index_put_((held.slots,), held.marker)

    return _ours(markers.fill_slots, rig), _looped(loop, rig.device)


def count_mismatches(rig: Rig) -> tuple[Trial, Trial]:
    def loop(held: _Buffers) -> torch.Tensor:
        return torch.stack([(buffer[held.slots] != held.marker).sum() for buffer in held.buffers]).sum()

    return _ours(markers.count_mismatches, rig), _looped(loop, rig.device)


def _looped(loop: Callable[[_Buffers], object], device: torch.device) -> Trial:
    held = _Buffers(device)
    return Trial(held.calls(partial(loop, held)), held.snapshot)


def _ours(function: Callable[..., object], rig: Rig) -> Trial:
    held = _Buffers(rig.device)
    # These functions have no pool, so their launches are read from the launcher.
    launcher = open_backend(rig.backend, open_device(rig.device), (function.__name__,))
    as_pool: Any = SimpleNamespace(stats=lambda: SimpleNamespace(launches=launcher.launches, host_syncs=0))
    call = partial(function, held.buffers, held.slots, MARKER, backend=lambda *_: launcher)
    return Trial(held.calls(call), held.snapshot, [as_pool])


_SETTING = f"{NUM_BUFFERS} buffers"
CASES = [
    Case("fill_slots", f"{NUM_SLOTS} slots, beside a loop of index_put_", _SETTING, fill_slots, target=5),
    Case("count_mismatches", f"{NUM_SLOTS} slots, beside a loop of indexed compares", _SETTING, count_mismatches),
]
