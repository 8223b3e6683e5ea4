import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Entries
from fusedpool.kernels.triton.commit import fusedpool_commit


@triton.jit
def fusedpool_release_states(call: Call, entries: Entries, BLOCK: tl.constexpr) -> None:
    fusedpool_commit(call, entries, BLOCK)
