import triton
import triton.language as tl

from fusedpool.kernels.ops import Call, Segments
from fusedpool.kernels.triton.reclaim import PEER_ONLY, STRICT, reclaim, segment_runs


@triton.jit
def fusedpool_evict_segments(call: Call, segments: Segments, BLOCK: tl.constexpr) -> None:
    reclaim(call, segments, segment_runs, segments.num_segments, segments.num_pages, PEER_ONLY | STRICT, BLOCK)
