"""The back ends that tests run on, and the rig that builds pools and tensors for one of them."""

from dataclasses import dataclass

import pytest
import torch

import fusedpool
from fusedpool.runtime.backends import cupy_variant, load_kernel
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting
from tests.rig import emulator, tools
from tests.rig.guards import Guards, guarded_device


@dataclass(frozen=True)
class Target:
    variant: str  # a back end's name, or a sanitizer's
    blocks: int = 0  # 0 launches as the product does; otherwise always this many
    warp: int = 0
    device: str = "cpu"

    @property
    def slow(self):
        return self.device == "cpu" and self.variant not in ("cpu", "reference")

    def __str__(self):
        return (
            f"{self.variant}{self.warp or ''}" + f"x{self.blocks}" * bool(self.blocks) + "-gpu" * (self.device != "cpu")
        )


REFERENCE, CPU = Target("reference"), Target("cpu")
SANITIZED = [Target(name, blocks, warp) for name in ("tsan", "asan") for warp in (32, 64) for blocks in (1, 3)]
if torch.cuda.is_available():
    DEVICE = [Target(name, blocks, device="cuda") for name in ("triton", cupy_variant()) for blocks in (0, 3)]
else:
    DEVICE = [Target("triton", 1), Target("triton", 3)]
EVERYDAY = [REFERENCE, CPU, *DEVICE, Target("tsan", 1, 32), Target("asan", 3, 64)]
COMPILED = [CPU, *DEVICE, *SANITIZED]


def params(targets=EVERYDAY):
    return [pytest.param(t, id=str(t), marks=[pytest.mark.triton] * (t.variant == "triton")) for t in targets]


def small_unified(num_blocks, page_size=2, *, windowed=True, max_requests=4, policy="lazy", **where):
    """A unified pool in which a token is 32 bytes, and a state exactly fills a block."""
    kv = fusedpool.KVLayout(layers=1, heads=1, head_dim=4, dtype=torch.float32)
    state = fusedpool.StateLayout(layers=2, parts={"ssm": ((4 * page_size,), torch.float32)})
    layouts = {"full": kv, "window": kv if windowed else None, "state": state}
    num_bytes = (num_blocks + 1) * 32 * page_size
    return fusedpool.UnifiedPool(num_bytes, **layouts, max_requests=max_requests, policy=policy, **where)


class _FixedGrid(Launcher):
    """Launches a set number of blocks whatever the size, so that small cases cover the spread path."""

    blocks = 1

    def choose(self, op, size):
        return super().choose(op, size)[0], self.blocks if op.phases else 1


class Rig:
    def __init__(self, target):
        self.target = target
        self.device = torch.device("cpu") if target.device == "cpu" else torch.device("cuda", 0)
        self._guards = Guards()
        self._emulated = None
        if target.variant in emulator.SANITIZERS:
            self._emulated = emulator.Emulated(emulator.runner_for(target.variant, target.warp))
        elif target.variant not in ("cpu", "reference"):
            tools.package("triton" if target.variant == "triton" else "cupy")
        self.backend = self._fixed_grid if target.blocks else target.variant

    def _fixed_grid(self, device, operations):
        # Narrow in the interpreter, so that loops go round.
        setting = Setting(self.target.variant, block=16 if self.target.device == "cpu" else 256)
        tuning = {operation: [Bucket(ANY_WORK, setting)] for operation in operations}
        emulated = self._emulated
        launcher = _FixedGrid(setting.variant, emulated or device, tuning, emulated.load if emulated else load_kernel)
        launcher.blocks = self.target.blocks
        return emulated.watch(launcher, tuning) if emulated else launcher

    def build(self, pool_class, *args, **kwargs):
        device = self._emulated or guarded_device(self._guards, self.device)
        return pool_class(*args, device=device, backend=self.backend, **kwargs)

    def pages(self, *args, **kwargs):
        return self.build(fusedpool.PagePool, *args, **kwargs)

    def windows(self, *args, **kwargs):
        return self.build(fusedpool.WindowPool, *args, **kwargs)

    def states(self, *args, **kwargs):
        return self.build(fusedpool.StatePool, *args, **kwargs)

    def place(self, tensor):
        """A contiguous copy on the device, between guards. AddressSanitizer has its own."""
        if self._emulated:
            return tensor.clone(memory_format=torch.contiguous_format)
        return self._guards.empty(tensor.numel(), tensor.dtype, self.device).view(tensor.shape).copy_(tensor)

    def tensor(self, values, dtype=torch.int64):
        return self.place(torch.tensor(values, dtype=dtype))

    def table(self, num_rows=4, width=32):
        return self.place(torch.zeros(num_rows, width, dtype=torch.int32))

    def check_guards(self):
        self._guards.check()
