import triton
import triton.language as tl

from fusedpool.kernels.ops import Call
from fusedpool.kernels.triton.pool import open_pool, page_of_slot, ring_at
from fusedpool.kernels.triton.runs import DEPTH, program_share
from fusedpool.kernels.triton.take import COMMIT, FILL, Demand, commit_take, decide, end_fill


@triton.jit
def fusedpool_alloc(
    call: Call, num_tokens: int, num_pages: int, num_peers: int, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One run on fresh pages, so a token's number alone gives its slot."""
    pool = open_pool(call)
    if call.phase != COMMIT:
        demand, size = Demand(num_tokens, num_pages, num_peers), pool.page_size.to(tl.int32)
        grant = decide(pool, demand, num_tokens >= 0)
        first, end = program_share(num_tokens)
        while first < end:
            index = first.to(tl.int32) + tl.arange(0, DEPTH * BLOCK)
            rank, given = page_of_slot(pool, index), tl.where(grant.granted, index < end, False)
            page = tl.load(ring_at(pool.pages, grant.start + rank), given, other=0)
            peer = tl.load(ring_at(pool.peers, grant.peer_start + rank), given & (rank < num_peers), other=0)
            offset = index - rank * size
            tl.store(out + index, tl.where(given, page * size + offset, 0), index < end)
            tl.store(pool.mapping + (page * size + offset), peer * size + offset, peer > 0)
            first += DEPTH * BLOCK
        end_fill(pool, demand, grant, BLOCK)
    if call.phase != FILL:
        commit_take(pool, call.stamp, num_peers, BLOCK)
