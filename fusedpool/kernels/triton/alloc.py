import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, Call, Index, Table
from fusedpool.kernels.triton.take import READ_ONLY, grow_rows


@triton.jit
def _growth_of(batch: Batch, r: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    return r * 0, r * 0, r * 0 + batch.num_tokens, r * 0


@triton.jit
def fusedpool_alloc(
    call: Call, num_tokens: int, num_pages: int, num_peers: int, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    zero = num_tokens * 0
    nothing = Index(zero, zero)
    batch = Batch(nothing, nothing, nothing, nothing, zero + 1, num_tokens, num_pages, num_peers)
    grow_rows(call, Table(zero, zero, zero, zero + 1, num_tokens), batch, _growth_of, out, READ_ONLY, BLOCK)
