"""Lifts the cap on running requests, and takes each checkpoint's slot just before it is written, or skips it."""

from itertools import compress
from typing import Any

from sglang.srt.managers.schedule_batch import _MambaRadixCacheV2TrackEntry

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.allocators import NO_SLOT
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features import Feature, Uncovered
from fusedpool.sglang.features.state_slots import cap
from fusedpool.sglang.features.state_slots.adder import SlotsAdmission
from fusedpool.sglang.features.state_slots.no_buffer import CuttingAdmission
from fusedpool.sglang.features.state_slots.slots import StateSlots, make_lazy
from fusedpool.sglang.protocols import Batch, BuiltPools, HasAllocator, Req, Scheduler
from fusedpool.sglang.startup.catalog import Traits
from fusedpool.sglang.startup.hooks import install

_UNTRACKED = _MambaRadixCacheV2TrackEntry(track_mask=False, track_position=-1, track_seqlen=-1)


class StateSlotsFeature(Feature):
    applies = staticmethod(cap.may_lift)

    def __init__(self, configurator: Any, traits: Traits) -> None:
        super().__init__(configurator, traits)
        self._cap = cap.Cap(cap.graph_rows(configurator.device))
        if missed := install(cap.HOOKS):
            raise Uncovered(f"the hook on {missed[0]} did not take")

    def before_sizing(self) -> None:
        cap.lift(self._cap)

    def hooks(self) -> Hooks:
        batch = "managers.schedule_batch.ScheduleBatch"
        caching = _try_alloc_mamba_slot, prepare_for_caching_req, cleanup_after_caching_req
        return {
            **hooks_on("mem_cache.allocation", alloc_for_extend),
            **hooks_on(batch, _mamba_radix_cache_v2_req_prepare_for_extend, _alloc_tracking_slots),
            **hooks_on("mem_cache.unified_cache.components.mamba.MambaComponent", *caching),
            **(hooks_on(batch, check_decode_mem) if "unified" in self.traits else {}),
        }

    def undo_sizing(self, built: BuiltPools) -> Any:
        return cap.restore(built)

    def commit(self, built: BuiltPools) -> None:
        make_lazy(built.req_to_token_pool)
        self._most_running = built.max_running_requests

    def describe(self) -> str:
        return f"up to {self._most_running} requests at once, where SGLang would run {self._cap.stock}"

    def start(self, scheduler: Scheduler) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        counts = counts_of(allocator, scheduler.tree_cache, slots_on_demand=True)
        allocator.fusedpool_slots = slots = StateSlots(scheduler, counts, self._cap.stock)
        admission = SlotsAdmission if slots.tracks else CuttingAdmission
        allocator.fusedpool_admission = admission(scheduler, counts, slots)

    def figures(self, scheduler: Scheduler) -> dict[str, Any]:
        return {"skipped_checkpoints": slots.num_skipped} if (slots := slots_of(scheduler)) else {}


FEATURE = StateSlotsFeature


def slots_of(owner: HasAllocator) -> StateSlots | None:
    return getattr(owner.token_to_kv_pool_allocator, "fusedpool_slots", None)


def check_decode_mem(original: Method, batch: Batch, *args: Any, **kwargs: Any) -> bool:
    """In unified memory, give up checkpoints rather than retract a request."""
    while not original(batch, *args, **kwargs):
        if not ((slots := slots_of(batch)) and slots.shed_for_decode()):
            return False
    return True


def alloc_for_extend(original: Method, batch: Batch) -> Any:
    if (slots := slots_of(batch)) is None:
        return original(batch)
    writing = slots.before_prefill(batch.reqs)
    allocated = original(batch)
    if writing:
        candidates = [(req, req.kv.mamba_next_track_idx) for req in writing]
        for req in writing[batch.tree_cache.kv_storage().take_tracking_slots(candidates, batch.tree_cache) :]:
            slots.note_skip(req)
    return allocated


def _mamba_radix_cache_v2_req_prepare_for_extend(original: Method, batch: Batch, req: Req) -> Any:
    """A request that has no slot for a checkpoint writes none."""
    is_empty = req.kv.mamba_ping_pong_empty[req.kv.mamba_next_track_idx]
    return _UNTRACKED if is_empty and slots_of(batch) else original(batch, req)


def _alloc_tracking_slots(original: Method, batch: Batch, candidates: list[tuple[Any, int]]) -> Any:
    if not candidates or (slots := slots_of(batch)) is None:
        return original(batch, candidates)
    chosen = slots.at_boundary([req for req, _ in candidates])
    served = iter(original(batch, list(compress(candidates, chosen))))
    return [is_chosen and next(served) for is_chosen in chosen]


def _try_alloc_mamba_slot(original: Method, component: Any, req: Req | None = None) -> Any:
    """Where a running request donates its checkpoint, SGLang would give it a slot for the next one at once."""
    cache = component.cache
    if req is not None and cache.enable_mamba_extra_buffer and slots_of(cache):
        return NO_SLOT
    return original(component, req)


def prepare_for_caching_req(
    original: Method, component: Any, req: Req, insert_params: Any, token_ids_len: int, is_finished: bool
) -> Any:
    """Cache no empty entry."""
    kv = req.kv
    if kv.mamba_ping_pong_empty and kv.mamba_ping_pong_empty[kv.mamba_last_track_idx] and slots_of(component.cache):
        kv.mamba_last_track_seqlen = None  # A verify that was in flight may have named a slot that was given up.
        insert_params.mamba_checkpoint_dropped = not is_finished
    return original(component, req, insert_params, token_ids_len, is_finished)


def cleanup_after_caching_req(
    original: Method, component: Any, req: Req, is_finished: bool, insert_result: Any = None, insert_params: Any = None
) -> None:
    """Learn which states are left in the prefix cache."""
    original(component, req, is_finished, insert_result, insert_params)
    if slots := slots_of(component.cache):
        if is_finished and req.finished():
            slots.prefixes.note_finish(req, 0 if insert_result is None else req.kv.cache_protected_len)
        elif insert_result is not None:
            slots.prefixes.note_cached(req)
