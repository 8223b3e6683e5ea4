"""Takes a few requests through SGLang's prefix cache, on its own allocator and on a pool. The counts must agree."""

from sglang.srt.mem_cache.common import evict_from_tree_cache

from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.features.pools.takeover import Takeover
from fusedpool.sglang.features.scratch import NUM_TOKENS, Scratch, require_same


def compare_allocators() -> None:
    stock, ours = Scratch(), Scratch()
    Takeover(ours.allocator, ours.table, "cpu").commit()
    require_same("the free and cached tokens", _serve(stock), _serve(ours))
    (watch,) = watches_of(ours.allocator)
    watch.settle()
    require_same("the faults", [], [fault.name.lower() for fault in watch.alarms.take()])
    watch.pool.audit()


def _serve(server: Scratch) -> list[tuple[int, int]]:
    """Two requests cache one prefix, a third hits it, a fourth leaves nothing, and then the cache is emptied."""
    server.open_cache()
    counts = []
    for prompts in ([(1, 20), (1, 30)], [(1, 50), (2, 10)]):
        reqs = [server.request(*prompt) for prompt in prompts]
        for req in reqs:
            server.prefill(req)
        for req in reqs:
            server.release(req, cached=req.origin_input_ids[0] == 1)
            counts.append((server.allocator.available_size(), server.cache.evictable_size()))
    evict_from_tree_cache(server.cache, NUM_TOKENS)
    return [*counts, (server.allocator.available_size(), server.cache.evictable_size())]
