"""The settings that are worth trying for each operation."""

from dataclasses import replace

from fusedpool.kernels.ops import OPERATIONS, STATELESS
from fusedpool.tuning.settings import Setting, may_spread

# (items, threads) of a block: one AMD wave, the default, two items a thread, and the widest that a GPU allows.
_TRITON_SHAPES = ((256, 256), (64, 64), (512, 256), (1024, 1024))
# The C++ keeps a tile of rows in static shared memory, and at 512 threads the frees pass NVIDIA's 48 kB of that.
_CPP_BLOCKS = (256, 64, 128)


def candidates(variant: str, operation: str, *, amd: bool = False) -> list[Setting]:
    """Every setting of `variant` to try, the defaults among them."""
    if variant == "cpu":
        return [Setting("cpu")]
    shapes = _TRITON_SHAPES if variant == "triton" else [(block, block) for block in _CPP_BLOCKS]
    single = [Setting(variant, block, threads) for block, threads in shapes]
    spread = [replace(setting, spread=True) for setting in single]
    if variant == "triton" and amd:
        # One block of four waves has an execution unit for each. The largest grid puts about two on each of an MI300X.
        single.append(Setting(variant, waves_per_eu=1))
        spread.append(Setting(variant, spread=True, waves_per_eu=2))
    if not may_spread(operation):
        return single
    # A kernel of one phase pays nothing to spread, and takes one block anyway when that is enough.
    return spread if OPERATIONS[operation].phases == STATELESS else single + spread


def builds(variant: str, operation: str, *, amd: bool = False) -> list[Setting]:
    """The distinct kernels that those candidates need."""
    return list(dict.fromkeys(setting.build for setting in candidates(variant, operation, amd=amd)))
