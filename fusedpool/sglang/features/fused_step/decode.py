"""A decode step: whether it fits, what leaves the window, and one launch for that, the last finishes and its slots.

This runs between every two forward passes, on caches that they have emptied. So it asks SGLang once for all that
cannot change, and visits a request in Python only when something is due for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.beam_search.batch_tail import append_beam_tail, num_beam_member_rows, strip_beam_tail
from sglang.srt.environ import envs
from sglang.srt.managers.req import ReqKvInfo
from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.common import available_and_evictable_str, evict_from_tree_cache
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand, window_retire_interval, windows_retire_by_forward
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec

from fusedpool.runtime._native import add_one, count_up, find_multiples
from fusedpool.runtime.checks import HostInts
from fusedpool.sglang import Method
from fusedpool.sglang.allocators.pages import PagedAdapter, TokenAdapter
from fusedpool.sglang.allocators.storage import WINDOW
from fusedpool.sglang.allocators.swa import WindowAdapter
from fusedpool.sglang.allocators.unpaired import AllWindowAdapter, UnpairedAdapter
from fusedpool.sglang.features.fused_step.eviction import Evictor, unlock_prompts
from fusedpool.sglang.features.fused_step.tracking import StateTracker, Tracker

_DECODE = ForwardMode.DECODE
_host_vector = torch.empty(0, dtype=torch.int64, device="cpu").new_empty
_COUNTERS = "decode_batch_idx", "kv", ReqKvInfo.kv_allocated_len, ReqKvInfo.kv_committed_len
# At page size 1, a pool that has run short takes up to 16 steps' tokens from the prefix cache, but at most a 64th of
# what is evictable. That makes a window model's whole step about 2% faster, on a CPU.
_STEPS_TRIMMED, _CACHE_PARTS = 16, 64


class Decoder:
    """One scheduler's decode steps. `beams` is its beam coordinator. Unless this `prepares` them, SGLang does."""

    tracker_type: type[Tracker] = StateTracker

    def __init__(self, cache: Any, beams: Any, *, prepares: bool = True) -> None:
        self._cache, self._beams, self.prepares = cache, beams, prepares
        self._allocator = allocator = cache.token_to_kv_pool_allocator
        self._pool, self._page_size = allocator.pool, allocator.page_size
        self._has_window, self._ran_short = cache.supports_swa(), False
        by_length = self._has_window and not (envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get() or windows_retire_by_forward())
        evicts = by_length and self._has_one_window()
        self.evictor = Evictor(allocator.watch, cache, window_retire_interval()) if evicts else None
        self._tracker = self.tracker_type(cache) if get_exec().mamba.enable_mamba_decode_tracking else None
        paired = isinstance(allocator, WindowAdapter)
        self._trims_pages = isinstance(allocator, TokenAdapter | PagedAdapter) and cache.supports_prefix_sharing()
        self._trims_ahead = self._page_size == 1 and (self._trims_pages or (paired and cache.supports_prefix_sharing()))
        self._window_space = (IdSpaceKind.SLIDING_WINDOW, id(allocator.get_kvcache())) if paired else None

    def fits(self, batch: Any) -> bool:
        """SGLang's verdict, with its evictions from the prefix cache. It would ask each request for its length."""
        reqs, free = batch.reqs, self._allocator.available_size()
        needed = len(reqs) * self._page_size
        if self._beams._num_live_groups:  # They need page size 1, and have rows beyond their requests.
            needed += num_beam_member_rows(reqs)
        elif free < needed:
            needed = self._fresh_tokens(batch)
        return free >= needed or self._makes_room(batch, needed)

    def reclaims_windows(self, reqs: list[Any], fits: Callable[[], Any]) -> bool:
        """Before anyone is retracted, take back the pages that are outside their windows but not yet due."""
        if not (isinstance(self._allocator, WindowAdapter | AllWindowAdapter) and self._has_window):
            return False
        if Evictor(self._allocator.watch, self._cache, 1).evict(reqs) and fits():
            return True
        return unlock_prompts(self._cache, reqs) and bool(fits())

    def prepare(self, batch: Any) -> None:
        """`ScheduleBatch.prepare_for_decode`, without drafts."""
        batch.forward_mode = _DECODE
        batch.input_embeds = batch.replace_embeds = batch.replace_positions = batch.seq_lens_sum = None
        batch.mamba_track_seqlens_cpu = batch.mamba_prefill_track_mask_cpu = batch.mamba_clear_indices = None
        batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
        if self._beams._num_live_groups or batch.beam_tail is not None:
            strip_beam_tail(batch)
            append_beam_tail(batch)
        old_lens = batch.seq_lens_cpu
        if self.evictor:
            self.evictor.evict_due(batch.reqs, batch.req_pool_indices_cpu, old_lens)
        elif self._has_window:
            batch.maybe_evict_swa()
        lens = _host_vector(count := old_lens.numel())  # A forward pass may still read the old ones.
        add_one(old_lens, lens.data_ptr())
        self._grow(batch, lens, count)
        batch.seq_lens_cpu = lens
        num_decodes = count_up(batch.reqs, *_COUNTERS)
        if self._tracker:
            self._tracker.track(batch, lens, num_decodes)
        elif batch.mamba_track_mask is not None or batch.mamba_track_mask_cpu is not None:
            Tracker.forget(batch)

    def _grow(self, batch: Any, new_lens: torch.Tensor, num_rows: int) -> None:
        """Give each row a slot, and the batch its new lengths on the device."""
        # SGLang trims the prefix cache at every step, to keep a page free for each row. Here it is trimmed as far,
        # but only once the pool has run short, which makes many small evictions one.
        arguments = batch.req_pool_indices, new_lens, batch.seq_lens, batch.orig_seq_lens
        if self._ran_short or (results := self._pool.advance(*arguments)) is None:
            self._ran_short = False
            evict_from_tree_cache(self._cache, num_rows * self._page_size)
            if (results := self._pool.advance(*arguments)) is None:
                raise no_room(f"decode {num_rows} requests", self._cache)
        slots, window_slots, batch.seq_lens, batch.orig_seq_lens = results
        if self._window_space:
            slots.translated = self._window_space, window_slots  # So they live as long as SGLang keeps the slots.
        batch.out_cache_loc = slots

    def _fresh_tokens(self, batch: Any) -> int:
        size, lens = self._page_size, batch.seq_lens_cpu
        return int(lens.numel() if size == 1 else len(find_multiples(lens, 0, size)) * size)

    def _makes_room(self, batch: Any, num_tokens: int) -> bool:
        self._ran_short = self._page_size > 1  # Otherwise this makes all the room that SGLang wants.
        if self._trims_ahead and self._trim_ahead(num_tokens):
            return True
        if self._trims_pages:
            self._cache.evict_for_alloc(KVDemand(full_tokens=num_tokens))
            return bool(self._allocator.available_size() >= num_tokens)
        asking = {"num_tokens": num_tokens, "requests": batch.reqs, "spec_algorithm": batch.spec_algorithm}
        return bool(check_decode_capacity(self._cache, self._allocator, **asking))

    def _trim_ahead(self, num_tokens: int) -> bool:
        """Evict for several steps at once, as SGLang does at any larger page size. True if this step then fits."""
        cache, allocator, most = self._cache, self._allocator, _STEPS_TRIMMED * num_tokens
        full, windows = cache.full_evictable_size(), {}
        if self._window_space and allocator.swa_available_size() < num_tokens:
            windows[WINDOW] = max(num_tokens, min(most, cache.window_evictable_size(WINDOW) // _CACHE_PARTS))
        short = self._pool.sides[0].available() < num_tokens
        cache.evict_for_alloc(KVDemand(max(num_tokens, min(most, full // _CACHE_PARTS) * short), windows))
        return bool(allocator.available_size() >= num_tokens)

    def _has_one_window(self) -> bool:
        return isinstance(self._allocator, WindowAdapter | UnpairedAdapter)


class DraftDecoder(Decoder):
    """Under speculative decoding a row holds whole pages ahead of its length, so most steps grow only a few rows."""

    def __init__(self, cache: Any, beams: Any, *, prepares: bool = True) -> None:
        super().__init__(cache, beams, prepares=False)
        self.prepares_drafts = prepares

    def fits(self, batch: Any) -> bool:
        size, free = self._page_size, self._allocator.available_size()
        if free >= len(batch.reqs) * -(-get_decode_ahead() // size) * size:
            return True
        needed = self._pages_between(*self._growth(batch.reqs)[1:]) * size
        return free >= needed or self._makes_room(batch, needed)

    def prepare_drafts(self, batch: Any) -> None:
        """`eagle_prepare_for_decode`, which n-gram, STANDALONE and MTP drafts use too."""
        reqs = batch.reqs
        if batch.seq_lens_cpu is None:
            batch.max_seq_len_host = max([req.kv.kv_allocated_len for req in reqs])
        if self.evictor:
            self.evict(batch)
        elif self._has_window:
            batch.maybe_evict_swa()
        count_up(reqs, "decode_batch_idx")
        growing, starts, ends = self._growth(reqs)
        rows = [kv.req_pool_idx for kv in growing]
        self.extend(len(reqs), sum(ends) - sum(starts), (rows, starts, ends))
        for kv, end in zip(growing, ends, strict=True):
            kv.kv_allocated_len = end

    def evict(self, batch: Any) -> None:
        """Queue what has left the windows. The batch's own lengths may be on the device alone."""
        if self.evictor:
            lens = [req.kv.kv_committed_len for req in batch.reqs]
            self.evictor.evict_due(batch.reqs, batch.req_pool_indices_cpu, lens)

    def extend(self, num_reqs: int, num_tokens: int, columns: Sequence[HostInts], *copies: torch.Tensor) -> None:
        """One launch for the queued releases and evictions, and one that grows rows from their starts to their ends."""
        pool, size = self._pool, self._page_size
        if pool.has_staged:
            pool.step_rows((), ())
        if num_tokens and (self._ran_short or pool.extend_rows(columns, *copies) is None):
            self._ran_short = False
            evict_from_tree_cache(self._cache, num_tokens + num_reqs * size * (size > 1))  # as much as SGLang does
            if pool.extend_rows(columns, *copies) is None:
                raise no_room(f"draft for {num_reqs} requests", self._cache)

    def _pages_between(self, starts: list[int], ends: list[int]) -> int:
        size = self._page_size
        return int(sum(ends) // size + sum([-start // size for start in starts]))

    def _growth(self, reqs: list[Any]) -> tuple[list[Any], list[int], list[int]]:
        """The KV records of the rows that must grow, and from where to where."""
        size, ahead = self._page_size, get_decode_ahead()
        growing = [kv for req in reqs if (kv := req.kv).kv_committed_len + ahead > kv.kv_allocated_len // size * size]
        ends = [-(-(kv.kv_committed_len + ahead) // size) * size for kv in growing]
        return growing, [kv.kv_allocated_len for kv in growing], ends


def decoder_for(scheduler: Any) -> Decoder:
    kind = Decoder if scheduler.spec_algorithm.is_none() else DraftDecoder
    plain = scheduler.token_to_kv_pool_allocator.watch.writes(scheduler.req_to_token_pool)
    return kind(
        scheduler.tree_cache,
        scheduler.beam_coordinator,
        prepares=plain and not scheduler.model_config.is_encoder_decoder,
    )


def no_room(work: str, cache: Any) -> RuntimeError:
    return RuntimeError(f"there is no room to {work}: {available_and_evictable_str(cache)}")


def check_decode_mem(original: Method, batch: Any, selected_indices: list[int] | None = None) -> Any:
    if (decoder := getattr(batch.token_to_kv_pool_allocator, "decoder", None)) is None:
        return original(batch, selected_indices)
    if decoder.fits(batch) if selected_indices is None else original(batch, selected_indices):
        return True
    if decoder.reclaims_windows(batch.reqs, lambda: original(batch, selected_indices)):
        return True
    slots = getattr(batch.token_to_kv_pool_allocator, "on_demand", None)
    while slots and slots.shed_for_decode():
        if original(batch, selected_indices):
            return True
    return False


def prepare_for_decode(original: Method, batch: Any) -> None:
    allocator = batch.token_to_kv_pool_allocator
    if (decoder := getattr(allocator, "decoder", None)) and decoder.prepares and batch.reqs:
        decoder.prepare(batch)
        return
    if decoder and allocator.state_slots is not None:
        allocator.state_slots.pool.apply_staged()  # SGLang is about to read the ping-pong table.
    original(batch)


def eagle_prepare_for_decode(original: Method, batch: Any) -> None:
    decoder = getattr(batch.token_to_kv_pool_allocator, "decoder", None)
    if isinstance(decoder, DraftDecoder) and decoder.prepares_drafts:
        decoder.prepare_drafts(batch)
    else:
        original(batch)


def alloc_for_spec_decode(original: Method, cache: Any, requests: Any, **asked: Any) -> None:
    """DFlash, DSpark, DFly and UNO work out how far each row grows, and have those lengths on the device too."""
    decoder, batch = getattr(cache.token_to_kv_pool_allocator, "decoder", None), asked.get("batch")
    if not (isinstance(decoder, DraftDecoder) and decoder.prepares_drafts and batch is not None):
        original(cache, requests, **asked)
        return
    reqs, num_tokens = asked["reqs"], asked["num_needed_tokens"]
    columns = batch.req_pool_indices_cpu, asked["cur_kv_lens_cpu"], asked["nxt_kv_lens_cpu"]
    copies = asked["req_pool_indices"], asked["cur_kv_lens"], asked["nxt_kv_lens"]
    decoder.extend(len(reqs), num_tokens, columns, *copies)
    if num_tokens:
        for req, end in zip(reqs, asked["nxt_kv_lens_cpu"].tolist(), strict=True):
            req.kv.kv_allocated_len = end


def maybe_evict_swa(original: Method, batch: Any) -> None:
    allocator = batch.token_to_kv_pool_allocator
    if not ((decoder := getattr(allocator, "decoder", None)) and decoder.evictor and batch.forward_mode.is_decode()):
        original(batch)  # Its own loop, which the storage still turns into one launch.
    elif isinstance(decoder, DraftDecoder):
        decoder.evict(batch)
    else:
        decoder.evictor.evict(batch.reqs)
        allocator.pool.apply_staged()


def _window_in(original: Method, ids: Any, space: Any) -> Any:
    """A forward pass asks for the window slots that it writes, which a decode step has translated already."""
    key, window_slots = getattr(ids.write_virtual, "translated", (None, None))
    return window_slots if key == space.key else original(ids, space)
