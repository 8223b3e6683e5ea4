"""Bugs to plant in a scheduler. Each takes effect at the `nth` chance, and then at no other unless `every` is set."""

from itertools import count

from fusedpool import WindowPool
from fusedpool.pools.entries import EntryPool
from fusedpool.pools.staged_pages import StagingPool
from tests.sglang.engines import around


def _at(nth, every=False):
    calls = count(1)
    return lambda: (call := next(calls)) == nth or (every and call > nth)


def _once_serving(owner, name, wrapper):
    """`around`, but not for the scratch pools of the start-up check."""
    from sglang.srt.managers.scheduler import Scheduler

    around(Scheduler, "run_event_loop", lambda run, scheduler: around(owner, name, wrapper) or run(scheduler))


def evict_twice(nth, every=False):
    """The prefix cache frees an evicted node's pages twice."""
    from fusedpool.sglang.allocators.storage import BatchingStorage

    due = _at(nth, every)

    def faulty(free_units, storage, sub_pool, slots, **options):
        if due():
            free_units(storage, sub_pool, slots.clone(), **options)
        free_units(storage, sub_pool, slots, **options)

    around(BatchingStorage, "free_units", faulty)


def release_twice(nth):
    """A request's own pages are freed twice as it ends."""
    due = _at(nth)

    def faulty(release, pool, row, start, end, *evicted):
        for _ in range(1 + (start < end and due())):
            release(pool, row, start, end, *evicted)

    _once_serving(StagingPool, "stage_release", faulty)


def slide_twice(nth, every=False):
    """The pages that have left their windows are freed twice."""
    from fusedpool.sglang.allocators.unpaired import AllWindowPool

    due = _at(nth, every)
    for owner in (StagingPool, AllWindowPool):
        around(owner, "stage_evictions", lambda evict, pool, spans: evict(pool, spans * (1 + (bool(spans) and due()))))


def free_state_twice(nth):
    """The prefix cache frees a checkpoint's slot twice."""
    from fusedpool.sglang.allocators.storage import BatchingStorage

    due = _at(nth)

    def faulty(free_state_slots, storage, sub_pool, slots):
        for _ in range(1 + due()):
            free_state_slots(storage, sub_pool, slots.clone())

    around(BatchingStorage, "free_state_slots", faulty)


def release_state_twice(nth):
    """A request's working slot is freed twice as it ends."""
    from fusedpool.sglang.allocators.mamba.storage import StateAdapter

    due = _at(nth)

    def faulty(release, state, table, req, **options):
        if due():
            state.slots.free(req.kv.mamba_pool_idx.unsqueeze(0))
        release(state, table, req, **options)

    around(StateAdapter, "release", faulty)


def free_past_the_pool(nth):
    """The prefix cache frees slots past the pool in place of a node's own, which are lost."""
    from fusedpool.sglang.allocators.storage import BatchingStorage

    due = _at(nth)
    around(
        BatchingStorage,
        "free_units",
        lambda free, storage, pool, slots, **_: free(storage, pool, slots + (due() << 20)),
    )


def free_states_past_the_pool(nth):
    from fusedpool.sglang.allocators.storage import BatchingStorage

    due = _at(nth)
    around(
        BatchingStorage,
        "free_state_slots",
        lambda free, storage, pool, slots: free(storage, pool, slots + (due() << 20)),
    )


def lose_the_last_release(num_requests):
    """The last request's row is overwritten with slots past the pool just before it is freed."""
    due = _at(num_requests)

    def faulty(release, pool, row, *bounds):
        pool.table[row] += (bounds[0] < bounds[1] and due()) << 20
        release(pool, row, *bounds)

    _once_serving(StagingPool, "stage_release", faulty)


def _run_dry(watch):
    """Leave the device nothing for the next allocation, as a double free in a pool that is full of cache does."""
    pool = watch.pool
    pool.apply_staged()
    slots = pool.alloc(pool.available())
    if isinstance(pool, EntryPool):
        pool.free(slots * 0, counted=True)
    else:
        pool.free_segments([slots * 0], **({"peers_live": True} if isinstance(pool, WindowPool) else {}))

    def give_back(tick):
        del watch.tick
        pool.free(slots)
        return tick()

    around(watch, "tick", give_back)


def pad_a_decode(nth):
    at_decode(nth, lambda allocator, batch: _run_dry(allocator.watch))


def pad_a_decode_that_takes_a_page():
    due = _at(1)

    def bug(allocator, batch):
        if batch.new_tokens_required_next_decode() and due():
            _run_dry(allocator.watch)

    at_decode(1, bug, every=True)


def _once_when(condition, bug):
    from sglang.srt.managers.scheduler import Scheduler

    due = _at(1)

    def faulty(update_running_batch, scheduler, batch):
        if condition(scheduler) and due():
            bug(scheduler, batch)
        return update_running_batch(scheduler, batch)

    around(Scheduler, "update_running_batch", faulty)


def pad_a_decode_with_a_full_queue():
    def bug(scheduler, batch):
        scheduler.max_queued_requests = 1
        _run_dry(batch.token_to_kv_pool_allocator.watch)

    _once_when(lambda scheduler: len(scheduler.running_reqs) == 4, bug)


def pad_beside_a_prefetch():
    _once_when(
        lambda scheduler: scheduler.tree_cache.buffer_pipeline.staged_prefetches,
        lambda scheduler, batch: _run_dry(batch.token_to_kv_pool_allocator.watch),
    )


def pad_beside_a_waiting_turn():
    _once_when(
        lambda scheduler: (
            any(req.kv.holds_kv for req in scheduler.waiting_queue)
            and any(req.kv.kv_allocated_len % 16 for req in scheduler.running_reqs)
        ),
        lambda scheduler, batch: free_a_page_in_use(batch.token_to_kv_pool_allocator, batch),
    )


def pad_beside_a_finish():
    """Pad the step that is in flight as a request stops, whose last slot the prefix cache is thus given."""
    from sglang.srt.managers.req_types import FINISH_MATCHED_TOKEN

    def bug(allocator, batch):
        batch.reqs[0].request_finish(FINISH_MATCHED_TOKEN(0))
        _run_dry(allocator.watch)

    at_decode(5, bug)


def pad_state_slots():
    from fusedpool.sglang.allocators.storage import BatchingStorage

    due = _at(2)

    def faulty(acquire, storage, reqs):
        if due():
            _run_dry(storage._allocator.state_slots.watch)
        return acquire(storage, reqs)

    around(BatchingStorage, "acquire", faulty)


def at_decode(nth, bug, every=False):
    """Call `bug(allocator, batch)` just before a decode step allocates."""
    from fusedpool.sglang.features.fused_step.decode import Decoder
    from fusedpool.sglang.features.fused_step.drafts import DraftDecoder

    due = _at(nth, every)

    def faulty(fits, decoder, batch):
        if due():
            bug(batch.token_to_kv_pool_allocator, batch)
        return fits(decoder, batch)

    around(Decoder, "fits", faulty)
    around(DraftDecoder, "fits", faulty)


def free_a_free_page(allocator, batch):
    allocator.free_segment(allocator.free_pages[-1:] * allocator.page_size, start_pos=0)


def free_minus_ones(allocator, batch):
    allocator.free_segment(allocator.free_pages.new_full([64 * allocator.page_size], -1), start_pos=0)


def _partial_page(allocator, batch):
    kv = next(req.kv for req in batch.reqs if req.kv.kv_allocated_len % allocator.page_size)
    return batch.req_to_token_pool.req_to_token[kv.req_pool_idx, kv.kv_allocated_len - 1].reshape(1)


def free_a_page_in_use(allocator, batch):
    allocator.free_segment(_partial_page(allocator, batch), start_pos=0)


def free_a_window_page_in_use(allocator, batch):
    peer = allocator.translate_loc_from_full_to_swa(_partial_page(allocator, batch).long())
    allocator.swa_attn_allocator.free_segment(peer, start_pos=0)
