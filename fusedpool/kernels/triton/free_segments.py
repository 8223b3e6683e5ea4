import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Segments
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, reclaim, segment_runs


@triton.jit
def fusedpool_free_segments(call: Call, segments: Segments, BLOCK: tl.constexpr) -> None:
    reclaim(call, segments, segment_runs, segments.num_segments, segments.num_pages, FREES_PAGE | STRICT, BLOCK)
