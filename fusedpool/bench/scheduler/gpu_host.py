"""Makes a scheduler on a CPU pay what the host of a GPU server pays, by one price list for stock and for fusedpool.

Both sides run their GPU code paths. A kernel's body is the device's work, so nobody is billed for it. The driver is
absent, so each call to it runs small torch operators instead. Their time follows the machine's pace and the state of
its caches, as that of SGLang's own torch operators does.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import KernelInterface

from fusedpool.bench import fake_cuda
from fusedpool.bench.placement import LAUNCH, UPLOAD
from fusedpool.bench.scheduler.clock import UNBILLED, Clock
from fusedpool.bench.scheduler.stand_ins import stand_in_for
from fusedpool.kernels.ops import OPERATIONS, STATELESS, WHOLE
from fusedpool.pools import base
from fusedpool.runtime import backends
from fusedpool.runtime import device as devices
from fusedpool.runtime.launcher import Launcher
from fusedpool.tuning.settings import Setting, default_buckets

ORDERING, OPERATOR = "orderings", "operators"  # a call on a stream or an event; a torch operator with a large body
PRICES = {LAUNCH: 2, UPLOAD: 2, ORDERING: 1, OPERATOR: 1}  # in small torch operators
_LARGE = 4096  # elements

# Modules that choose between a kernel and a slower form by `is_cuda`.
_ASK_FOR_CUDA = ("sglang.kernels.ops.memory.", "sglang.kernels.ops.kvcache.", "sglang.srt.mem_cache.")


class Driver:
    """Stands for the GPU's driver. `on_launch` hears the name of each of SGLang's kernels."""

    def __init__(self, clock: Clock, on_launch: Callable[[str], None] = lambda name: None) -> None:
        self.charged: Counter[str] = Counter()  # by the keys of `PRICES`
        self._clock, self._on_launch = clock, on_launch
        self._operator = torch.zeros(8, dtype=torch.int64).neg

    def charge(self, work: str) -> None:
        if self._clock.account != UNBILLED:
            self.charged[work] += 1
            for _ in range(PRICES[work]):
                self._operator()

    def kernel(self, body: Callable[..., Any], name: str | None = None, work: str = LAUNCH) -> Callable[..., Any]:
        """A launch of `body`. fusedpool's kernels have no `name`, since their pools count them."""
        switch = self._clock.switch

        def launch(*args: Any, **kwargs: Any) -> Any:
            self.charge(work)
            account = switch(UNBILLED)
            try:
                if name and account != UNBILLED:
                    self._on_launch(name)
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    return body(*args, **kwargs)
            finally:
                switch(account)

        return launch


def launch_triton_kernels(driver: Driver) -> None:
    """SGLang's Triton kernels go through `driver`, to a stand-in or to Triton's interpreter."""
    with_grid = KernelInterface.__getitem__

    def run(kernel: Any, grid: Any, *args: Any, **kwargs: Any) -> Any:
        return (stand_in_for(kernel) or with_grid(kernel, grid))(*args, **kwargs)

    def find(kernel: Any, grid: Any) -> Callable[..., Any]:
        if kernel.fn.__module__.startswith("fusedpool."):  # The pool's launcher has been through the driver.
            return with_grid(kernel, grid)  # type: ignore[no-any-return]
        launch = driver.kernel(run, kernel.fn.__name__)
        return lambda *args, **kwargs: launch(kernel, grid, *args, **kwargs)

    KernelInterface.__getitem__ = find


def pose_as_gpu(driver: Driver) -> None:
    """Patch this process, before it builds its pools."""
    launch_triton_kernels(driver)
    _charge_uploads(driver)
    _charge_orderings(driver)
    _give_pools_a_gpu(driver)
    asks = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith(_ASK_FOR_CUDA))
    torch.Tensor.is_cuda = asks  # type: ignore[assignment]


def unbill_large_operators(driver: Driver) -> None:
    """Stock copies its whole free list at each free, and sorts ids. A GPU does both while its host goes on."""
    join, join_unbilled = torch.cat, driver.kernel(torch.cat, work=OPERATOR)

    def cat(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        large = tensors[0].numel() + tensors[-1].numel() > _LARGE
        return (join_unbilled if large else join)(tensors, *args, **kwargs)

    torch.cat = cat
    torch.sort, torch.unique = driver.kernel(torch.sort), driver.kernel(torch.unique)


def _charge_uploads(driver: Driver) -> None:
    """Both sides upload by `to`, and say whether it blocks. On a CPU, `to` alone would cost nothing."""
    move = torch.Tensor.to

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if "non_blocking" in kwargs or (args and args[-1] is True):
            driver.charge(UPLOAD)
        return move(tensor, *args, **kwargs)

    torch.Tensor.to = to  # type: ignore[method-assign,assignment]


def _charge_orderings(driver: Driver) -> None:
    def order(*_: Any, **__: Any) -> None:
        driver.charge(ORDERING)

    def record_event(stream: Any) -> Any:
        order()
        return torch.cpu.Event()

    stream, event = torch.cpu.Stream, torch.cpu.Event
    for owner, names in (
        (stream, ("wait_stream", "wait_event")),
        (event, ("record", "wait", "synchronize")),
        (torch.Tensor, ("record_stream",)),
    ):
        for name in names:
            setattr(owner, name, order)
    stream.record_event = record_event  # type: ignore[method-assign,assignment]


def _give_pools_a_gpu(driver: Driver) -> None:
    """The pools run their GPU path's Python, and launch the host's kernels as often as a GPU's."""

    def open_device(device: Any) -> devices.Device:
        return devices.GpuDevice(devices.open_device(device).torch_device)

    def open_backend(choice: Any, gpu: devices.GpuDevice, operations: Iterable[str], check: Any) -> Launcher:
        host = devices.Device(gpu.torch_device)
        variant = backends.variants_for(choice, host)[0]

        def load(_: devices.Device, operation: str, setting: Setting) -> devices.Kernel:
            whole = backends.load_kernel(host, operation, Setting(variant))
            has_phases = OPERATIONS[operation].phases > STATELESS

            def body(blocks: int, args: tuple[Any, ...], stream: int) -> None:
                if blocks == 1 or not has_phases:
                    whole(1, args)
                    return
                (phase, *call), *rest = args
                if phase == 1:  # The first launch does the work of all phases, and the others do nothing.
                    whole(1, ((WHOLE, *call), *rest))

            return gpu.on_current_stream(driver.kernel(body))

        return Launcher(variant, gpu, {name: default_buckets("triton", name) for name in operations}, load)

    vars(base).update(open_device=open_device, open_backend=open_backend)
    fake_cuda.install(setattr)
