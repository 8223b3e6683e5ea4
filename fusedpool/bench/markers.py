"""The marker functions, beside the loops over buffers that one would write in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fusedpool.bench.trial import Counts, Snapshot, Trial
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


def fill_slots(device: torch.device, backend: str) -> tuple[Trial, Trial]:
    def loop(held: _Buffers) -> None:
        for buffer in held.buffers:
            buffer.index_put_((held.slots,), held.marker)

    return _ours(markers.fill_slots, device, backend), _looped(loop, device)


def count_mismatches(device: torch.device, backend: str) -> tuple[Trial, Trial]:
    def loop(held: _Buffers) -> torch.Tensor:
        return torch.stack([(buffer[held.slots] != held.marker).sum() for buffer in held.buffers]).sum()

    return _ours(markers.count_mismatches, device, backend), _looped(loop, device)


def _looped(loop: Callable[[_Buffers], object], device: torch.device) -> Trial:
    held = _Buffers(device)
    return Trial(held.calls(partial(loop, held)), snapshot=held.snapshot)


def _ours(function: Callable[..., object], device: torch.device, backend: str) -> Trial:
    held = _Buffers(device)
    # No pool keeps stats for these functions, so they run on a back end whose launches can be read.
    opened = open_backend(backend, open_device(device), (function.__name__,))

    @contextmanager
    def watch(counts: Counts) -> Iterator[None]:
        before = opened.launches
        yield
        counts.launches += opened.launches - before

    call = partial(function, held.buffers, held.slots, MARKER, backend=lambda *_: opened)
    return Trial(held.calls(call), snapshot=held.snapshot, watch=watch)
