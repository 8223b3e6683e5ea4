import triton
import triton.language as tl

from fusedpool.kernels.triton.decode import one_more
from fusedpool.kernels.triton.evict import evicted_runs
from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.reclaim import FREES_PAGE, STRICT, Ranges, reclaim
from fusedpool.kernels.triton.release import released_runs
from fusedpool.kernels.triton.runs import Index, Table
from fusedpool.kernels.triton.take import ONE_EACH, Demand, grow_rows


@triton.jit
def _column(address: tl.tensor, nth: tl.constexpr, count: tl.tensor) -> Index:
    return Index(address + count * 4 * nth, count * 0 + 4)


@triton.jit
def _ranges(table: Table, address: tl.tensor, count: tl.tensor) -> Ranges:
    return Ranges(table, _column(address, 0, count), _column(address, 1, count), _column(address, 2, count))


@triton.jit
def fusedpool_step(
    phase: tl.int64,
    pool_ptr: tl.int64,  # the view's descriptor
    release_stamp: tl.int64,
    evict_stamp: tl.int64,
    decode_stamp: tl.int64,
    table_ptr: tl.int64,  # [max_rows, width] int32
    row_step: tl.int64,
    column_step: tl.int64,
    max_rows: tl.int64,
    width: tl.int64,
    columns_ptr: tl.int64,  # int32: rows, starts and ends to release, the same to evict, rows and lengths to decode
    num_released: tl.int64,
    released_pages: tl.int64,
    num_evicted: tl.int64,
    evicted_pages: tl.int64,
    num_tokens: tl.int64,
    num_pages: tl.int64,
    out_ptr: tl.int64,  # [num_tokens] int64
    window_out_ptr: tl.int64,  # the same; written only where there is a window side
    BLOCK: tl.constexpr,
) -> None:
    """Release, evict, decode and translate, one after another in one program."""
    table = Table(table_ptr, row_step, column_step, max_rows, width)
    pool, whole = open_pool(pool_ptr), phase * 0
    if released_pages > 0:
        ranges = _ranges(table, columns_ptr, num_released)
        reclaim(
            whole, pool, release_stamp, ranges, released_runs, num_released, released_pages, FREES_PAGE | STRICT, BLOCK
        )
    tl.debug_barrier()
    if evicted_pages > 0:
        ranges = _ranges(table, columns_ptr + num_released * 12, num_evicted)
        reclaim(whole, pool, evict_stamp, ranges, evicted_runs, num_evicted, evicted_pages, STRICT, BLOCK)
    tl.debug_barrier()
    if num_tokens > 0:
        address = columns_ptr + (num_released + num_evicted) * 12
        rows = (_column(address, 0, num_tokens), _column(address, 1, num_tokens))
        demand = Demand(num_tokens, num_pages, tl.where(pool.has_peer, num_pages, 0))
        grow_rows(whole, pool, decode_stamp, table, rows, one_more, num_tokens, demand, out_ptr, ONE_EACH, BLOCK)
    first = whole
    while pool.has_peer & (first < num_tokens):
        index = first + tl.arange(0, BLOCK)
        slot = tl.load(out_ptr.to(tl.pointer_type(tl.int64)) + index, index < num_tokens, other=0)
        tl.store(window_out_ptr.to(tl.pointer_type(tl.int64)) + index, tl.load(pool.mapping + slot), index < num_tokens)
        first += BLOCK
