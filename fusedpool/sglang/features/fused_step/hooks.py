"""Hands each decode step to a `Decoder`, each prefill's allocation to `prefill`, and each finish to a `Finisher`."""

from typing import Any

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.features import Feature
from fusedpool.sglang.features.fused_step.decode import Decoder
from fusedpool.sglang.features.fused_step.drafts import DraftDecoder
from fusedpool.sglang.features.fused_step.finish import Finisher
from fusedpool.sglang.features.fused_step.prefill import alloc_for_extend
from fusedpool.sglang.protocols import Batch, BuiltPools, Cache, Req, RequestTable, Scheduler

_BATCH = "managers.schedule_batch.ScheduleBatch"


class FusedStepFeature(Feature):
    def prepare(self, built: BuiltPools) -> None:
        self._kind: type[Decoder] = DraftDecoder if "drafts" in self.traits else Decoder
        if "unified" in self.traits:  # No other server imports the code of unified memory.
            from fusedpool.sglang.features.fused_step.unified import ChainDecoder

            self._kind = ChainDecoder

    def hooks(self) -> Hooks:
        hooks = hooks_on(_BATCH, check_decode_mem, prepare_for_decode)
        hooks |= hooks_on("mem_cache.unified_radix_cache.UnifiedRadixCache", _checkpoint_into_tree)
        if "static" in self.traits:
            hooks |= hooks_on("mem_cache.allocation", alloc_for_extend)
        if "window" in self.traits:
            hooks |= hooks_on(_BATCH, maybe_evict_swa)
            hooks |= hooks_on("mem_cache.kv.alloc.iteration_ids.IterationIds", _window_in)
        if "drafts" in self.traits:
            hooks |= hooks_on("speculative.eagle_utils", eagle_prepare_for_decode)
            hooks |= hooks_on("mem_cache.allocation", alloc_for_spec_decode)
        return hooks

    def start(self, scheduler: Scheduler) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        is_plain = "unified" in self.traits or allocator.watch.writes(scheduler.req_to_token_pool)
        writes_table = is_plain and not scheduler.model_config.is_encoder_decoder
        allocator.fusedpool_decoder = self._kind(
            scheduler.tree_cache, scheduler.beam_coordinator, prepares=writes_table
        )
        if Finisher.serves(scheduler.tree_cache):
            allocator.fusedpool_finisher = Finisher(scheduler.tree_cache)


FEATURE = FusedStepFeature


def check_decode_mem(original: Method, batch: Batch, selected_indices: list[int] | None = None) -> Any:
    """The decoder answers for a whole batch that fits.

    Otherwise SGLang checks again, `reclaim` frees what window pages it can, and SGLang decides whom to retract.
    """
    decoder = getattr(batch.token_to_kv_pool_allocator, "fusedpool_decoder", None)
    if decoder and selected_indices is None and decoder.fits(batch):
        return True
    return original(batch, selected_indices)


def prepare_for_decode(original: Method, batch: Batch) -> None:
    decoder = getattr(batch.token_to_kv_pool_allocator, "fusedpool_decoder", None)
    if decoder and decoder.prepares and batch.reqs:
        decoder.prepare(batch)
    else:
        original(batch)


def _checkpoint_into_tree(original: Method, cache: Cache, req: Req, *, up_to: int, **kwargs: Any) -> None:
    finisher = getattr(cache.token_to_kv_pool_allocator, "fusedpool_finisher", None)
    if finisher and finisher.takes(req):
        finisher.finish(req, up_to)
    else:
        original(cache, req, up_to=up_to, **kwargs)


def eagle_prepare_for_decode(original: Method, batch: Batch) -> None:
    decoder = getattr(batch.token_to_kv_pool_allocator, "fusedpool_decoder", None)
    if isinstance(decoder, DraftDecoder) and decoder.prepares_drafts:
        decoder.prepare_drafts(batch)
    else:
        original(batch)


def alloc_for_spec_decode(original: Method, cache: Cache, requests: RequestTable, **asked: Any) -> None:
    """DFlash, DSpark, DFly and UNO work out how far each row grows, and have those lengths on the device too."""
    decoder, batch = getattr(cache.token_to_kv_pool_allocator, "fusedpool_decoder", None), asked.get("batch")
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


def maybe_evict_swa(original: Method, batch: Batch) -> None:
    """For a decode that SGLang prepares: a draft algorithm's own, or an encoder-decoder model's."""
    allocator = batch.token_to_kv_pool_allocator
    decoder = getattr(allocator, "fusedpool_decoder", None)
    if not (decoder and decoder.evictor and batch.forward_mode.is_decode()):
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
