"""A scheduler's requests, as the forecast follows them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.kv.alloc.demand import retained_window_tokens, window_retire_interval
from sglang.srt.runtime_context import get_schedule, mamba_checkpoint_grid

from fusedpool.admission.counts import Ints, as_table, column
from fusedpool.admission.sharing import mark_shared
from fusedpool.sglang.counts import ServerCounts
from fusedpool.sglang.features.reclaim import keeps_only_window, num_decoded
from fusedpool.sglang.prefix_keys import BLOCK_TOKENS, prompt_keys
from fusedpool.sglang.protocols import Req, Scheduler


class Running:
    def __init__(self, scheduler: Scheduler, counts: ServerCounts) -> None:
        self._scheduler, cache = scheduler, scheduler.tree_cache
        self.shares: bool = cache.supports_prefix_sharing()
        self.block_tokens: int = math.lcm(BLOCK_TOKENS, cache.page_size)  # between two of a request's `keys`
        if cache.supports_mamba():
            self.block_tokens = mamba_checkpoint_grid(cache.page_size)
        reclaims = "unified" not in counts.pools  # see `reclaim`
        self.unlocks_prompts = reclaims and keeps_only_window(cache)
        self.window: int | None = None
        self.kept_tokens: int | None = None
        if cache.supports_swa() and any(pool.window for pool in counts.pools.values()):
            self._window_name, self.window = max(cache.window_lengths(), key=lambda named: named[1])
            self._retained = retained_window_tokens(self.window, cache.page_size, supports_prefix_sharing=self.shares)
            # With overlap, eviction goes by a length that is a step old.
            lag = get_schedule().launches_before_result + (0 if reclaims else window_retire_interval())
            self.kept_tokens = self._retained + lag + cache.window_checkpoint_interval()

    def reqs(self) -> list[Any]:
        scheduler = self._scheduler
        return [*scheduler.running_reqs, *scheduler.prefill_launched_reqs, *scheduler.chunked_reqs]

    def keys(self, req: Req) -> Sequence[int]:
        return prompt_keys(req, self.block_tokens) if self.shares else ()

    def table(self) -> Ints:
        """The requests that hold memory, each as a row of `Request`'s fields."""
        reqs = [req for req in self.reqs() if req.kv.holds_kv]
        fields: list[int] = []
        for req in reqs:
            kv, written, sampling = req.kv, len(req.output_ids), req.sampling_params
            prompt = len(req.origin_input_ids)
            length = max(kv.kv_committed_len, prompt + written - 1, prompt)
            left, started = prompt + sampling.max_new_tokens - 1 - length, getattr(req, "fusedpool_started", 0)
            fields += length, left, kv.kv_allocated_len, written, sampling.ignore_eos, started, kv.cache_protected_len
            fields += self._window_of(req, length) if self.window else (0, 0)
        table = as_table(np.array(fields, np.int64))
        if self.shares:
            mark_shared(table, self._scheduler.tree_cache.protected_size(), map(self.keys, reqs), self.block_tokens)
        else:
            column(table, "shared")[:] = 0
        # A streaming session keeps what its turn holds.
        for index in [index for index, req in enumerate(reqs) if req.session is not None and req.session.streaming]:
            column(table, "shared")[index] = reqs[index].kv.kv_allocated_len - 1
        return table

    def _window_of(self, req: Req, length: int) -> tuple[int, int]:
        """Where its window pages begin, and where the window ends that the prefix cache has locked for it."""
        kv = req.kv
        start = max(kv.get_evicted_seqlen(self._window_name), kv.cache_protected_len)
        if not self.shares or (req.lock and req.lock.swa_released):
            return start, 0
        own_locked = min(max(kv.cache_protected_len - req.cached_tokens, 0), self._retained)
        return start - own_locked, length - num_decoded(req)
