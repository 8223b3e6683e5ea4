"""Gives admission a `Conversations`, and tells that of each new prompt."""

from functools import partial
from operator import attrgetter
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_memory, get_schedule

from fusedpool.admission.conversations import Conversations
from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features import Feature
from fusedpool.sglang.prefix_keys import BLOCK_TOKENS, is_streaming, prompt_keys
from fusedpool.sglang.protocols import Cache, Req, Scheduler


class ConversationsFeature(Feature):
    @staticmethod
    def applies() -> bool:
        """Another policy or priorities set the queue's order. A host tier keeps what the device evicts."""
        has_own_order = get_schedule().schedule_policy != "fcfs" or get_schedule().enable_priority_scheduling
        return not (has_own_order or get_memory().disable_radix_cache or get_memory().enable_hierarchical_cache)

    def hooks(self) -> Hooks:
        return hooks_on("managers.scheduler.Scheduler", _add_request_to_queue)

    def start(self, scheduler: Scheduler) -> None:
        allocator, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        if cache.supports_prefix_sharing():
            allocator.fusedpool_conversations = Conversations(
                counts_of(allocator, cache),
                attrgetter("fusedpool_turn"),
                partial(_look_up, cache),
                block_tokens=BLOCK_TOKENS,
                window=max(length for _, length in cache.window_lengths()) if cache.supports_swa() else 0,
            )


FEATURE = ConversationsFeature


def _look_up(cache: Cache, req: Req) -> int:
    """The match is not given the request, so it changes nothing but how recently the prefix was used."""
    key = RadixKey.from_req(req, req.origin_input_ids)
    return int(cache.match_prefix(MatchPrefixParams(key=key)).device_prefix_len)


def _add_request_to_queue(original: Method, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> Any:
    """A request that is queued again after a retraction keeps its turn."""
    conversations = getattr(scheduler.token_to_kv_pool_allocator, "fusedpool_conversations", None)
    if conversations and not hasattr(req, "fusedpool_turn"):
        # A streaming session has its history in memory of its own, so its turn counts as small.
        keys, num_tokens = prompt_keys(req, BLOCK_TOKENS), 1 if is_streaming(req) else len(req.origin_input_ids)
        queue, step = scheduler.waiting_queue, scheduler.forward_ct
        req.fusedpool_turn = conversations.note_arrival(req, keys, num_tokens, queue, step)
    return original(scheduler, req, *args, **kwargs)
