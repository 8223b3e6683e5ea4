import triton
import triton.language as tl

from fusedpool.kernels.ops import Batch, Call, Lengths, RowsCall, Table
from fusedpool.kernels.triton.decode import fusedpool_decode
from fusedpool.kernels.triton.evict import fusedpool_evict
from fusedpool.kernels.triton.pool import open_pool
from fusedpool.kernels.triton.release import fusedpool_release
from fusedpool.kernels.triton.runs import load_index


@triton.jit
def fusedpool_step(
    call: RowsCall,
    evict_stamp: int,
    decode_stamp: int,
    lengths: Lengths,
    table: Table,
    released: Batch,
    evicted: Batch,
    decoded: Batch,
    out: tl.tensor,
    window_out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pool, whole = open_pool(call), call.phase * 0
    first, originals = whole, tl.cast(lengths.grown_original, tl.pointer_type(tl.int32))
    while first < lengths.num_rows:
        r = first + tl.arange(0, BLOCK)
        named = r < lengths.num_rows
        tl.store(lengths.grown + r, load_index(lengths.old, r, named) + 1, named)
        tl.store(originals + r, (load_index(lengths.old_original, r, named) + 1).to(tl.int32), named)
        first += BLOCK
    if released.num_pages > 0:
        fusedpool_release(Call(whole, call.pool, call.stamp), table, released, BLOCK)
    tl.debug_barrier()
    if evicted.num_pages > 0:
        fusedpool_evict(Call(whole, call.pool, evict_stamp), table, evicted, BLOCK)
    tl.debug_barrier()
    if decoded.num_rows > 0:
        fusedpool_decode(RowsCall(whole, call.pool, decode_stamp, call.claims), table, decoded, out, BLOCK)
    first = whole
    while pool.has_peers & (first < decoded.num_rows):
        index = first + tl.arange(0, BLOCK)
        live = index < decoded.num_rows
        tl.store(window_out + index, tl.load(pool.mapping + tl.load(out + index, live, other=0)), live)
        first += BLOCK
