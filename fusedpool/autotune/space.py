"""The settings that are worth trying for each operation."""

from dataclasses import replace

from fusedpool.kernels import _host
from fusedpool.kernels.layout import ONE_BLOCK, PHASES
from fusedpool.tuning.settings import STRETCHES, Setting

# (items, threads) of a block: one AMD wave, the default, two items a thread, and the widest that a GPU allows.
_TRITON_SHAPES = ((256, 256), (64, 64), (512, 256), (1024, 1024))
# The C++ keeps a tile of rows in static shared memory, and at 512 threads the frees pass NVIDIA's 48 kB of that.
_CPP_BLOCKS = (256, 64, 128)
_SKIMMING = ("release", "evict", "free", "free_window", "free_segments", "step")  # these free by stretches


def candidates(variant: str, operation: str, *, amd: bool = False) -> list[Setting]:
    """Every setting of `variant` to try, the defaults among them."""
    if variant == "cpu":
        stretches = STRETCHES if operation in _SKIMMING else (Setting.stretch,)
        avx2_choices = (False, True) if _host.has_avx2() else (False,)
        return [Setting("cpu", avx2=avx2, stretch=stretch) for avx2 in avx2_choices for stretch in stretches]
    shapes = _TRITON_SHAPES if variant == "triton" else [(block, block) for block in _CPP_BLOCKS]
    single = [Setting(variant, block, threads) for block, threads in shapes]
    spread = [replace(setting, spread=True) for setting in single]
    if variant == "triton" and amd:
        # One block of four waves has an execution unit for each. The largest grid puts about two on each of an MI300X.
        single.append(Setting(variant, waves_per_eu=1))
        spread.append(Setting(variant, spread=True, waves_per_eu=2))
    if PHASES[operation] == ONE_BLOCK:
        return single
    # A kernel of one phase pays nothing to spread, and takes one block anyway when that is enough.
    return spread if PHASES[operation] == 1 else single + spread


def builds(variant: str, operation: str, *, amd: bool = False) -> list[Setting]:
    """The distinct kernels that those candidates need."""
    return list(dict.fromkeys(setting.build for setting in candidates(variant, operation, amd=amd)))
