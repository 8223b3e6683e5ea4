"""A decode worker's preallocation, for all the requests that it admits in one pass.

SGLang gives each request its pages, writes its row, and reads the page ids back to tell the prefill worker where to
send. Here each is only counted. When the pass ends they share one launch, and then one read.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

from fusedpool.sglang.counts import WINDOW
from fusedpool.sglang.features.disaggregation.pages import Pages, Transfer, can_find, find_pages
from fusedpool.sglang.protocols import Req, Scheduler


class Arrivals:
    """Holds a pass's requests until its launch. `note_taken` is told the requests of each launch."""

    def __init__(self, scheduler: Scheduler, note_taken: Callable[[list[Any]], None]) -> None:
        self._allocator, self._requests = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
        self._scheduler, self._note_taken = scheduler, note_taken
        self.in_pass = False
        self.publishing: Pages | None = None
        self._taken: list[Transfer] = []  # counted, and not yet launched
        self._stateless: list[Req] = []  # requests that have a row, and not yet their state slots
        self._held: list[tuple[Any, dict[str, Any]]] = []  # calls to publish, until the pass ends
        self._unread: list[Transfer] = []  # launched, and their pages not yet read back
        self._destinations: dict[Req, Pages] = {}
        if type(self._requests) is DecodeReqToTokenPool:
            # Its own `write` does the same. But this one is hooked, and only with it does SGLang fuse a decode's write.
            self._requests.__class__ = type("DecodeTable", (DecodeReqToTokenPool,), {"write": ReqToTokenPool.write})

    def admit(self, queue: Any, run_pass: Callable[[], Any]) -> Any:
        self.in_pass = True
        try:
            outcome = run_pass()
        finally:
            self.in_pass = False
        if self._taken:
            self._unread, self._destinations = self._launch(), {}
            for pending in queue._pending_publish:  # SGLang will read their rows on another stream, behind this event.
                pending.allocated.record()
            held, self._held = self._held, []
            for decode_req, arguments in held:
                queue._publish_destination(decode_req, **arguments, metadata_buffer_preassigned=True)
            queue.note_destinations_queued(len(held))  # They are in the transfer queue already.
        return outcome

    def take(self, req: Req, start: int, end: int, window_tails: Mapping[str, int]) -> bool:
        """Give `req` these positions, with window pages only for a tail that is named. False if they do not fit."""
        window_start = end - window_tails.get(WINDOW, end)
        if not self._allocator.pool.stage_growth(req.kv.req_pool_idx, start, end, window_start):
            return False
        req.kv.allocate_prealloc(end)
        if window_tails:
            req.kv.set_evicted_seqlen(WINDOW, window_start)
        self._taken.append(Transfer(req, req.kv.req_pool_idx, start, end, prefix_len=start))
        if not self.in_pass:  # A retracted request, whose KV is copied back at once.
            self._launch()
        return True

    def take_states(self, reqs: list[Req]) -> None:
        """Set the requests' state slots aside, so that SGLang counts them as taken."""
        state = self._allocator.state
        needed = sum(state.pending_request_slots(self._requests, req) for req in reqs)
        self._stateless += reqs
        if needed <= state.slots.available_size():
            state.slots.pool.set_aside += needed
        else:
            self._acquire_states()  # That raises SGLang's own error.

    def hold(self, queue: Any, decode_req: Any, arguments: dict[str, Any]) -> None:
        """Publish when the pass ends. The pass itself must see the metadata buffers run out."""
        decode_req.metadata_buffer_index = queue.req_to_metadata_buffer_idx_allocator.alloc()
        decode_req.req.time_stats.set_decode_transfer_queue_entry_time()
        self._held.append((decode_req, arguments))

    def destination_of(self, queue: Any, req: Req) -> Pages | None:
        """The pages of `req`, from the shared read. None where SGLang's own read has other effects, and must run."""
        if self._unread:
            state_types = queue.kv_manager.kv_args.state_types
            if can_find(self._allocator, state_types) and not queue.enable_staging:
                self._destinations = find_pages(self._scheduler, self._unread, state_types, wait=True)
            self._unread = []
        return self._destinations.pop(req, None)

    def _acquire_states(self) -> None:
        reqs, self._stateless = self._stateless, []
        if reqs:
            self._allocator.state_slots.pool.set_aside = 0
            self._allocator.state.acquire(self._requests, reqs, [req.kv.req_pool_idx for req in reqs])

    def _launch(self) -> list[Transfer]:
        taken, self._taken = self._taken, []
        self._acquire_states()
        self._allocator.pool.apply_staged()
        self._note_taken([transfer.req for transfer in taken])
        return taken
