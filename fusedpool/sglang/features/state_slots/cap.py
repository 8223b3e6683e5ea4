"""Lifts SGLang's cap on a Mamba model's running requests, which prices each at up to five slots.

The request table, the CUDA graphs and the drafts' scratch states are sized by the cap, so it is lifted while the pools
are sized. If the feature is then turned off, `restore` puts SGLang's cap back.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from sglang.srt.mem_cache.allocation_sizing import get_req_to_token_row_width
from sglang.srt.mem_cache.kv.state_policy import StateSlotStrategy
from sglang.srt.mem_cache.kv_cache_configurator import host_only_mamba_checkpoint
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_context, get_exec, get_memory, get_schedule

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.protocols import BuiltPools
from fusedpool.sglang.startup.status import NAME

_GIB = 1 << 30
_MOST_ROWS = 4096  # the rows that SGLang makes, unless it is asked for more


@dataclass
class Cap:
    graph_rows: int  # the largest batch with a CUDA graph. A larger one could be slower than SGLang's smaller one.
    ratio: int | None = None  # slots for each row of the request table; None leaves that to SGLang
    stock: int = 0  # the most requests that SGLang would run
    safe: int = _MOST_ROWS  # the most that SGLang could run in the slots that the drafts' scratch states have left

    @property
    def most_rows(self) -> int:
        return max(self.graph_rows, self.stock)


cap: Cap | None = None  # while it is lifted


def may_lift() -> bool:
    """Slots on demand need checkpoints that SGLang writes to the state pool itself."""
    mamba = get_exec().mamba
    if get_memory().disable_radix_cache or mamba.disable_mamba_decode_tracking:
        return False
    return not (mamba.enable_int8_mamba_checkpoint or host_only_mamba_checkpoint())


def graph_rows(device: str) -> int:
    if device == "cpu":
        return _MOST_ROWS
    decode = get_exec().graph.cuda_graph_config.decode
    has_graphs = decode.backend != Backend.DISABLED and decode.max_bs
    return int(decode.max_bs) if has_graphs else _MOST_ROWS


def lift(lifted: Cap) -> None:
    """Call before the pools are sized, once `HOOKS` are installed."""
    global cap
    cap = lifted


def restore(built: BuiltPools) -> Any:
    """`built`, with no more rows in use than SGLang would have made."""
    global cap
    lifted, cap = cap, None
    if lifted is None or built.max_running_requests <= (num_rows := min(lifted.stock, lifted.safe)):
        return built
    requests = built.req_to_token_pool
    requests.size = built.memory_pool_config.max_running_requests = num_rows
    if not built.token_to_kv_pool_allocator.pools_share_memory:
        requests._alloc_size = num_rows + 1
    requests.clear()
    return msgspec.structs.replace(built, max_running_requests=num_rows)


def _calculate_mamba_ratio(original: Method, configurator: Any) -> int:
    return cap.ratio if cap and cap.ratio else int(original(configurator))


def resolve_max_num_reqs(original: Method, configurator: Any, token_capacity: int) -> int:
    rows = int(original(configurator, token_capacity))
    return min(rows, cap.most_rows) if cap and cap.ratio else rows


class _Sizing(NamedTuple):
    ratio: int
    num_slots: int
    num_rows: int
    kv_gib: float


def _handle_max_mamba_cache(original: Method, configurator: Any, total_gib: float) -> float:
    """Sizes a static state pool, and returns the memory that is left for the KV pool.

    With drafts, each row has scratch states. Their memory comes from the state pool's own share, as long as that leaves
    two slots for each row. If the user has fixed the slots, it is what --max-total-tokens leaves unused.
    """
    if cap is None or configurator.is_draft_worker:
        return float(original(configurator, total_gib))
    lifted, asked_slots = cap, get_schedule().max_mamba_cache_size
    asked_rows = get_schedule().max_running_requests
    most_rows = _MOST_ROWS if asked_rows is None else max(asked_rows // configurator.attn_dp_size, 1)

    def sized(ratio: int) -> _Sizing:
        lifted.ratio = ratio
        get_context().override(NAME, max_mamba_cache_size=asked_slots)  # SGLang writes its result there.
        kv_gib = original(configurator, total_gib)
        num_slots = get_schedule().max_mamba_cache_size
        return _Sizing(ratio, num_slots, min(num_slots // ratio, most_rows), kv_gib)

    def kv_tokens(sizing: _Sizing) -> int:
        return int(configurator.config_from_budget(int(max(sizing.kv_gib, 0) * _GIB)).max_total_num_tokens)

    lifted.ratio = None
    best = stock = sized(configurator._calculate_mamba_ratio())
    lifted.stock = stock.num_rows
    most_rows = min(most_rows, lifted.most_rows)
    for ratio in range(stock.ratio - 1, 0, -1) if stock.num_rows else ():
        try:
            other = sized(ratio)
        except RuntimeError:  # The scratch states leave no slot.
            break
        is_free = (other.num_slots, other.kv_gib) == (stock.num_slots, stock.kv_gib)
        if not is_free and (ratio < 2 or (asked_slots is not None and kv_tokens(other) < kv_tokens(stock))):
            break
        if other.num_rows > best.num_rows and other.num_slots >= stock.ratio:
            best = other
    lifted.safe = best.num_slots // stock.ratio
    row_bytes = 4 * get_req_to_token_row_width(configurator.model_config.context_len)
    return float(sized(best.ratio).kv_gib - (best.num_rows - stock.num_rows) * row_bytes / _GIB)


class _OneSlot(StateSlotStrategy, frozen=True):  # type: ignore[misc, call-arg]
    def slots_per_request(self) -> int:
        return 1


def size_plan(original: Method, plan: Any, inputs: Any, **options: Any) -> Any:
    """Sizes unified memory, where only --max-mamba-cache-size sets a cap. SGLang counts the rows' memory itself."""
    stock = original(plan, inputs, **options)
    if cap is None:
        return stock
    cap.stock = stock.max_running_requests
    if inputs.state_slots is None or inputs.state_strategy is None:
        return stock
    most_rows = min(cap.most_rows, inputs.running_cap or inputs.state_slots)
    strategy = _OneSlot(**msgspec.structs.asdict(inputs.state_strategy))
    return original(plan, msgspec.structs.replace(inputs, state_strategy=strategy, running_cap=most_rows), **options)


_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
HOOKS: Hooks = {
    **hooks_on(_CONFIGURATOR, _calculate_mamba_ratio, _handle_max_mamba_cache, resolve_max_num_reqs),
    **hooks_on("mem_cache.kv.sizing", size_plan),
}
