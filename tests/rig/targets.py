"""The back ends that tests run on, and the rig that builds pools and tensors for one of them."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

import fusedpool
from fusedpool.kernels.layout import MAX_BLOCKS
from fusedpool.kernels.ops import OPERATIONS, STATELESS
from fusedpool.runtime.backends import cupy_variant, load_kernel
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting, default_buckets
from tests.rig import emulator, tools
from tests.rig.guards import Guards, guarded_device
from tests.rig.ptx.runner import Runner

VARIED = -1  # as a target's blocks: another number at each call, up to MAX_BLOCKS


@dataclass(frozen=True)
class Target:
    variant: str  # a back end's name, an emulator's, or "ptx"
    blocks: int = 0  # 0 launches as the product does; otherwise always this many
    warp: int = 0
    device: str = "cpu"
    build: Setting | None = None  # for "ptx": the compiler and the block shape

    @property
    def slow(self):
        return self.device == "cpu" and self.variant in ("triton", "ptx", *emulator.SANITIZERS)

    def __str__(self):
        grid = {0: "", VARIED: "xN"}.get(self.blocks, f"x{self.blocks}")
        if self.build:
            return f"ptx-{self.build}{grid}".replace(" ", "-")
        return f"{self.variant}{self.warp or ''}{grid}" + "-gpu" * (self.device != "cpu")


REFERENCE, CPU = Target("reference"), Target("cpu")
FIBERS = Target("fibers", VARIED, 4)  # Narrow blocks are quick, and make loops go round on small cases.
SANITIZED = [Target("tsan", 1, 64), Target("tsan", 3, 32), Target("asan", 1, 32), Target("asan", 3, 64)]
if torch.cuda.is_available():
    DEVICE = [Target(name, blocks, device="cuda") for name in ("triton", cupy_variant()) for blocks in (0, 3)]
else:
    DEVICE = [Target("triton", 1), Target("triton", 3)]
EVERYDAY = [REFERENCE, CPU, FIBERS, *DEVICE, Target("tsan", 1, 32), Target("asan", 3, 64)]
COMPILED = [CPU, FIBERS, *DEVICE, *SANITIZED]


def params(targets=EVERYDAY):
    def marks(target):
        return [pytest.mark.triton] * (target.variant == "triton") + [pytest.mark.slow] * target.slow

    return [pytest.param(target, id=str(target), marks=marks(target)) for target in targets]


def small_unified(num_blocks, page_size=2, *, windowed=True, max_requests=4, policy="lazy", **where):
    """A unified pool in which a token is 32 bytes, and a state exactly fills a block."""
    kv = fusedpool.KVLayout(layers=1, heads=1, head_dim=4, dtype=torch.float32)
    state = fusedpool.StateLayout(layers=2, parts={"ssm": ((4 * page_size,), torch.float32)})
    layouts = {"full": kv, "window": kv if windowed else None, "state": state}
    num_bytes = (num_blocks + 1) * 32 * page_size
    return fusedpool.UnifiedPool(num_bytes, **layouts, max_requests=max_requests, policy=policy, **where)


class _ForcedGrid(Launcher):
    """Launches `blocks()` blocks whatever the size, so that small cases cover the spread path."""

    def choose(self, op, size):
        return super().choose(op, size)[0], self.blocks() if op.phases else 1


class Rig:
    """If it `repeats`, each phase of a spread operation is launched twice, as it may be after a Ctrl-C."""

    def __init__(self, target, seed=0, repeats=False):
        self.target, self._repeats = target, repeats
        self.repeated = set()  # (operation, phase)
        self.device = torch.device("cpu") if target.device == "cpu" else torch.device("cuda", 0)
        self._guards, self._rng = Guards(), random.Random(seed)
        self._tracked = emulator.TrackedDevice() if target.variant in emulator.SANITIZERS else None
        self.runner = None
        if target.variant in emulator.FLAGS:
            self.runner = emulator.runner_for(target.variant, target.warp)
        elif target.variant == "ptx":
            tools.package("triton" if target.build.variant == "triton" else "cupy")
            self.runner = Runner(target.build)
            self._tracked = self.runner.device
        elif target.variant not in ("cpu", "reference"):
            tools.package("triton" if target.variant == "triton" else "cupy")
        self.backend = self._forced_grid if target.blocks else self._default_grid if target.build else target.variant

    def _default_grid(self, device, operations):
        def reshaped(bucket):
            return replace(bucket, setting=replace(build, spread=bucket.setting.spread))

        build = self.target.build
        tuning = {name: [*map(reshaped, default_buckets(build.variant, name))] for name in operations}
        return Launcher(build.variant, self._tracked, tuning, self._load)

    def _forced_grid(self, device, operations):
        # Narrow in the interpreter, so that loops go round.
        setting = Setting(self.target.variant, block=16 if self.target.device == "cpu" else 256, spread=True)
        tuning = {operation: [Bucket(ANY_WORK, setting)] for operation in operations}
        launcher = _ForcedGrid(setting.variant, self._tracked or device, tuning, self._load)
        launcher.blocks = self._blocks
        return launcher

    def _blocks(self):
        if self.target.blocks != VARIED:
            return self.target.blocks
        # Few blocks most often: then each has much to do, and a launch is cheap.
        return MAX_BLOCKS if self._rng.random() < 0.01 else int(2 ** self._rng.triangular(0, 8, 0))

    def _load(self, device, operation, setting):
        op = OPERATIONS[operation]

        def emulated(blocks, args):
            self.runner.launch(op, blocks, self._rng.getrandbits(31), args, device)

        def twice(blocks, args):
            kernel(blocks, args)
            if phase := args[0][0]:
                kernel(blocks, args)
                self.repeated.add((operation, phase))

        kernel = emulated if self.runner else load_kernel(device, operation, setting)
        return twice if self._repeats and op.phases > STATELESS else kernel

    def build(self, pool_class, *args, **kwargs):
        device = self._tracked or guarded_device(self._guards, self.device)
        return pool_class(*args, device=device, backend=self.backend, **kwargs)

    def pages(self, *args, **kwargs):
        return self.build(fusedpool.PagePool, *args, **kwargs)

    def windows(self, *args, **kwargs):
        return self.build(fusedpool.WindowPool, *args, **kwargs)

    def states(self, *args, **kwargs):
        return self.build(fusedpool.StatePool, *args, **kwargs)

    def place(self, tensor):
        """A contiguous copy on the device, between guards. The sanitizers and the PTX machine check bounds instead."""
        if self._tracked:
            return self._tracked.empty(tensor.numel(), dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        return self._guards.empty(tensor.numel(), tensor.dtype, self.device).view(tensor.shape).copy_(tensor)

    def tensor(self, values, dtype=torch.int64):
        return self.place(torch.tensor(values, dtype=dtype))

    def share(self, tensor):
        """Tell the sanitizers of a tensor that a pool keeps, and that no call names."""
        if self._tracked:
            self._tracked.share([tensor])
        return tensor

    def table(self, num_rows=4, width=32):
        return self.place(torch.zeros(num_rows, width, dtype=torch.int32))

    def check_guards(self):
        self._guards.check()
