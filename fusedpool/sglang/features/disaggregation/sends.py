"""A prefill worker's sends, for all the requests that one forward pass has completed.

SGLang looks up each request's page ids and copies them to the host. Here the sends wait until the whole result has been
processed, and share one look-up and one copy. As in stock, the scheduler need not wait for that copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.utils.device import async_d2h

from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.features.disaggregation.arrivals import knows_states
from fusedpool.sglang.protocols import Req, Scheduler


class Source(NamedTuple):
    """Where a request's KV lies. The ids are on the host, but may not have landed there yet."""

    page_ids: torch.Tensor
    states: list[Any]  # for each of SGLang's state types


class PageIds:
    """Stands for a run of slots, of which SGLang takes `[::page_size] // page_size`."""

    def __init__(self, page_ids: torch.Tensor) -> None:
        self._page_ids = page_ids

    def __getitem__(self, first_slots: slice) -> "PageIds":
        return self

    def __floordiv__(self, page_size: int) -> torch.Tensor:
        return self._page_ids


class Sends:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._allocator = scheduler, scheduler.token_to_kv_pool_allocator
        kv_args = scheduler.disagg_prefill_bootstrap_queue.kv_manager.kv_args
        self._state_types: list[Any] = kv_args.state_types
        # Staging cuts a send into parts, and a checksum needs the ids on the device.
        self._covered = knows_states(self._allocator, self._state_types) and not (
            scheduler.enable_staging or scheduler.kv_checksum_computer
        )
        self._held: list[Any] | None = None
        self.sending: Source | None = None
        kv_args.fusedpool_sends = self

    def after(self, process_result: Callable[[], None]) -> None:
        reqs: list[Req] = []
        self._held = reqs
        try:
            process_result()
        finally:
            self._held = None
        sources = self._read(reqs) if len(reqs) > 1 else [None] * len(reqs)  # Alone, SGLang's way needs no upload.
        try:
            for req, self.sending in zip(reqs, sources, strict=True):
                self._scheduler.send_kv(req)
        finally:
            self.sending = None

    def hold(self, req: Req) -> bool:
        """Hold a request's last send, if its peer is waiting for it. False for any other send."""
        if self._held is None or not self._covered or req.pending_bootstrap:
            return False
        if holds := req.extend_end >= len(req.origin_input_ids):
            self._held.append(req)
        return bool(holds)

    def _read(self, reqs: Sequence[Req]) -> Sequence[Source | None]:
        pool, requests, size = self._allocator.pool, self._scheduler.req_to_token_pool, self._allocator.page_size
        spans = [(req.kv.req_pool_idx, req.start_send_idx, len(req.origin_input_ids)) for req in reqs]
        if StateType.SWA in self._state_types:
            kept = kv_storage_of(requests, self._allocator).retained_window_lengths()[WINDOW]
            spans += [
                (row, max(req.disagg_decode_prefix_len, end - kept) // size * size, end)
                for req, (row, _, end) in zip(reqs, spans, strict=True)
            ]
        cells = [np.arange(start, end, size) + row * pool.table.stride(0) for row, start, end in spans]
        cells += [np.array([req.kv.req_pool_idx]) for req in reqs]
        lengths, count = [len(each) for each in cells], len(reqs)
        num_pages, num_cells = sum(lengths[:count]), sum(lengths[:-count])
        index = pool.link.to_tensor(np.concatenate(cells).tobytes(), torch.int64)
        ids = pool.table.new_empty(len(index))
        slots = torch.index_select(pool.table.view(-1), 0, index[:num_cells], out=ids[:num_cells])
        if StateType.SWA in self._state_types:
            slots[num_pages:] = pool.mapping[slots[num_pages:]]
        slots //= size
        if StateType.MAMBA in self._state_types:
            torch.index_select(requests.req_index_to_mamba_index_mapping, 0, index[num_cells:], out=ids[num_cells:])
        unhurried = all(_waits_itself(req.disagg_kv_sender) for req in reqs)
        parts = (async_d2h(ids) if unhurried else ids.cpu()).split(lengths)

        def payload(kind: Any, nth: int) -> Any:
            return parts[count + nth].numpy() if kind == StateType.SWA else [parts[nth - count][0].numpy()]

        return [Source(parts[nth], [payload(kind, nth) for kind in self._state_types]) for nth in range(count)]


def _waits_itself(sender: Any) -> bool:
    """Whether SGLang surely gives this sender an event with the ids. Any other reads them at once."""
    return bool(
        getattr(sender, "supports_host_tensor_indices", False)
        and sender.kv_mgr.kv_shard_size == 1
        and not sender.kv_mgr.enable_all_cp_ranks_for_transfer
    )
