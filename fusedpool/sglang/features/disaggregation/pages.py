"""Finds the pages and state slots of a whole batch of transfers, with one upload and one look-up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.utils.device import async_d2h

from fusedpool.sglang.counts import WINDOW
from fusedpool.sglang.protocols import Allocator, Req, Scheduler


class Transfer(NamedTuple):
    req: Req
    row: int
    start: int  # The positions from here up to `end` are to be sent.
    end: int
    prefix_len: int  # The decode worker has cached the positions before this, and needs no window pages for them.


class Pages(NamedTuple):
    """Where the KV of a transfer lies, as SGLang tells its transfer back end."""

    page_ids: torch.Tensor  # on the host
    states: list[Any]  # for each of SGLang's state types


def can_find(allocator: Allocator, state_types: list[Any]) -> bool:
    """Whether all that is sent beside the full pages is a Mamba slot or the window's pages."""
    known = {StateType.MAMBA}
    if allocator.has_window_pool and allocator.get_kvcache().request_window is None:
        known.add(StateType.SWA)
    return known.issuperset(state_types)


def find_pages(
    scheduler: Scheduler, transfers: Sequence[Transfer], state_types: list[Any], *, wait: bool
) -> dict[Req, Pages]:
    """Unless it is to `wait`, the ids may be read only behind an event that is recorded after this call."""
    allocator, requests = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
    pool, size, count = allocator.pool, allocator.page_size, len(transfers)
    spans = [(each.row, each.start, each.end) for each in transfers]
    if StateType.SWA in state_types:
        kept = kv_storage_of(requests, allocator).retained_window_lengths()[WINDOW]
        spans += [(each.row, max(each.prefix_len, each.end - kept) // size * size, each.end) for each in transfers]
    cells = [np.arange(start, end, size) + row * pool.table.stride(0) for row, start, end in spans]
    full_counts, window_counts = list(map(len, cells[:count])), list(map(len, cells[count:]))
    # The extra cell keeps the upload from being empty, as it is when every prompt was cached whole.
    index = pool.link.to_tensor(np.concatenate([*cells, [0]]).tobytes(), torch.int64)
    full_slots, windowed_slots = pool.table.view(-1)[index[:-1]].split([sum(full_counts), sum(window_counts)])

    def pages_of(slots: torch.Tensor) -> Any:
        return torch.from_numpy(slots.cpu().numpy() // size) if wait else async_d2h(slots // size)

    page_ids, payloads = pages_of(full_slots).split(full_counts), {}
    if StateType.SWA in state_types:
        payloads[StateType.SWA] = [ids.numpy() for ids in pages_of(pool.mapping[windowed_slots]).split(window_counts)]
    if StateType.MAMBA in state_types:
        working = (torch.Tensor.cpu if wait else async_d2h)(requests.req_index_to_mamba_index_mapping)
        payloads[StateType.MAMBA] = [[working[each.row].numpy()] for each in transfers]
    return {
        each.req: Pages(page_ids[nth], [payloads[kind][nth] for kind in state_types])
        for nth, each in enumerate(transfers)
    }
