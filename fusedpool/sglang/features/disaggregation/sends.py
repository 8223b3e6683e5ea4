"""A prefill worker's sends, for all the requests that one forward pass has completed.

SGLang looks up each request's page ids and copies them to the host. Here the sends wait until the whole result has been
processed, and share one look-up. As in stock, the scheduler need not wait for the ids to reach the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedpool.sglang.features.disaggregation.pages import Pages, Transfer, can_find, find_pages
from fusedpool.sglang.protocols import Req, Scheduler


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
        kv_args = scheduler.disagg_prefill_bootstrap_queue.kv_manager.kv_args
        self._scheduler, self._state_types = scheduler, kv_args.state_types
        # Staging cuts a send into parts, and a checksum needs the ids on the device.
        self._covered = can_find(scheduler.token_to_kv_pool_allocator, self._state_types) and not (
            scheduler.enable_staging or scheduler.kv_checksum_computer
        )
        self._held: list[Req] | None = None
        self.sending: Pages | None = None
        kv_args.fusedpool_sends = self

    def after(self, process_result: Callable[[], None]) -> None:
        reqs: list[Req] = []
        self._held = reqs
        try:
            process_result()
            self._held = None
            found = self._read(reqs) if len(reqs) > 1 else {}  # Alone, SGLang's way needs no upload.
            for req in reqs:
                self.sending = found.get(req)
                self._scheduler.send_kv(req)
        finally:
            self._held = self.sending = None

    def hold(self, req: Req) -> bool:
        """Hold a request's last send, if its peer is waiting for it. False for any other send."""
        if self._held is None or not self._covered or req.pending_bootstrap:
            return False
        if holds := req.extend_end >= len(req.origin_input_ids):
            self._held.append(req)
        return bool(holds)

    def _read(self, reqs: Sequence[Req]) -> dict[Req, Pages]:
        transfers = [
            Transfer(
                req, req.kv.req_pool_idx, req.start_send_idx, len(req.origin_input_ids), req.disagg_decode_prefix_len
            )
            for req in reqs
        ]
        must_wait = not all(_waits_itself(req.disagg_kv_sender) for req in reqs)
        return find_pages(self._scheduler, transfers, self._state_types, wait=must_wait)


def _waits_itself(sender: Any) -> bool:
    """Whether SGLang surely gives this sender an event with the ids. Any other reads them at once."""
    return bool(
        getattr(sender, "supports_host_tensor_indices", False)
        and sender.kv_mgr.kv_shard_size == 1
        and not sender.kv_mgr.enable_all_cp_ranks_for_transfer
    )
