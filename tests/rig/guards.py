"""Device memory between guard regions, since Triton's interpreter checks no bounds."""

import torch

from fusedpool.runtime.device import Device, GpuDevice

GUARD_BYTES = 4096
PATTERN = 0xA5  # As an id or a slot this is far out of range, so a stray read shows too.


class Guards:
    def __init__(self):
        self._arenas = []

    def empty(self, count, dtype, device):
        arena = torch.full((count * dtype.itemsize + 2 * GUARD_BYTES,), PATTERN, dtype=torch.uint8, device=device)
        self._arenas.append(arena)
        return arena[GUARD_BYTES : len(arena) - GUARD_BYTES].view(dtype)

    def check(self):
        for arena in self._arenas:
            guards = torch.cat([arena[:GUARD_BYTES], arena[-GUARD_BYTES:]])
            assert (guards == PATTERN).all(), f"a write outside a buffer of {len(arena) - 2 * GUARD_BYTES} bytes"


def guarded_device(guards, torch_device):
    plain = (Device if torch_device.type == "cpu" else GpuDevice)(torch_device)

    class Guarded(type(plain)):
        def to_tensor(self, packed, dtype=torch.uint8):
            return self.empty(len(packed), torch.uint8).copy_(plain.to_tensor(packed)).view(dtype)

        def upload(self, packed):
            return self.to_tensor(packed).data_ptr()

    device = Guarded(torch_device)
    device.empty = lambda count, dtype=torch.int64: guards.empty(count, dtype, torch_device)
    return device
