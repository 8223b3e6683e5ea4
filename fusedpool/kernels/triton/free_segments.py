import triton
import triton.language as tl

from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, reclaim


@triton.jit
def _runs_of(segments: tl.tuple, r: tl.tensor, mask: tl.tensor, page_size: tl.tensor) -> tuple[tl.tensor, ...]:
    words, uploaded = segments[3].to(tl.pointer_type(tl.int64)) + (r - 1) * 3, mask & (r > 0)
    return (
        tl.where(r == 0, segments[0], tl.load(words, uploaded, other=0)),
        tl.where(r == 0, segments[1], tl.load(words + 1, uploaded, other=0)),
        tl.where(r == 0, segments[2], tl.load(words + 2, uploaded, other=0)),
    )


@triton.jit
def fusedpool_free_segments(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    stamp: tl.int64,
    first_ptr: tl.int64,  # [first_count]: passed by value, so that a lone segment needs no upload
    first_step: tl.int64,
    first_count: tl.int64,
    others_ptr: tl.int64,  # [num_segments - 1, 3] int64: the same three words for each other segment
    num_segments: tl.int64,
    num_pages: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Free the pages of each segment, and those of their window peers that are left."""
    segments = (first_ptr, first_step, first_count, others_ptr)
    reclaim(phase, open_pool(pool_ptr), stamp, segments, _runs_of, num_segments, num_pages, FREES_PAGE | STRICT, BLOCK)
