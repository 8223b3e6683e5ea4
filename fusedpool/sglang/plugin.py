"""The entry point. SGLang calls `register` in each of its processes, and `configure` runs on each rank.

Nothing else is hooked or even imported until a rank sizes its pools.
"""

import itertools
import logging
import os
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from fusedpool.sglang import Method
from fusedpool.sglang.startup.status import (
    BACKEND,
    DISABLE,
    DISABLE_RESERVE,
    NAME,
    STRICT,
    sglang_version,
    switched_on,
    untested,
)
from fusedpool.sglang.startup.vote import Undecided, agree

if TYPE_CHECKING:
    from fusedpool.sglang.features.pools.takeover import Takeover
    from fusedpool.sglang.features.unified.takeover import ChainTakeover

logger = logging.getLogger("fusedpool")

POOLS_BUILT = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure"
STATE_ASKED = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
DISABLED = "FUSEDPOOL_DISABLE is set"
_rounds = itertools.count()  # so that each vote has a verdict of its own
_Prepared = TypeVar("_Prepared")


class SteppedAside(RuntimeError):
    """Why fusedpool cannot serve. It reaches SGLang only under FUSEDPOOL_STRICT."""


def register() -> None:
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        pkgutil.resolve_name(POOLS_BUILT)
        HookRegistry.register(POOLS_BUILT, configure, HookType.AROUND)
    except Exception as error:
        try:
            _step_aside(_ruled_out() or f"the start-up hook did not take: {_one_line(error)}")
        except SteppedAside as strict:
            raise SystemExit(str(strict)) from error  # SGLang would log any Exception, and serve on.


def configure(original: Method, configurator: Any, *args: Any, **kwargs: Any) -> Any:
    """The ranks vote twice: on what decides the pools' sizes, and on the pools that were built."""
    if getattr(configurator, "is_draft_worker", False):
        return original(configurator, *args, **kwargs)  # It shares the target's allocator.
    lifts, reason = _attempt(partial(_prepare_sizing, configurator))
    if reason is not None:
        _decline(reason)
        return original(configurator, *args, **kwargs)
    from fusedpool.sglang.features.state_slots import cap

    if lifts:
        cap.lift(configurator)
    built = original(configurator, *args, **kwargs)
    return built if activate(built, configurator) else cap.restore(built)


def activate(built: Any, configurator: Any) -> bool:
    takeover, reason = _attempt(partial(_prepare, built, configurator))
    if takeover is None or reason is not None:
        _decline(reason)
        return False
    from fusedpool.sglang.features.state_slots import cap, slots

    _publish(None)
    running = ""
    if cap.cap:
        slots.make_lazy(built.req_to_token_pool)
        running = f"; up to {built.max_running_requests} requests at once, where SGLang would run {cap.cap.stock}"
    takeover.commit()
    logger.info("fusedpool active: %s%s", takeover.describe(), running)
    return True


def _attempt(prepare: Callable[[], _Prepared]) -> tuple[_Prepared | None, str | None]:
    """What `prepare` gives, and why the plugin steps aside if any rank cannot serve."""
    prepared, reason = None, _ruled_out()
    if reason is None:
        try:
            prepared = prepare()
        except SteppedAside as uncovered:
            reason = str(uncovered)
        except Exception as error:  # a compiler, a driver, memory: stock needs none of what has failed
            logger.debug("fusedpool could not start", exc_info=True)
            reason = f"start-up failed: {_one_line(error)}"
    return prepared, _ask_other_ranks(reason)


def _prepare_sizing(configurator: Any) -> bool:
    """Whether the cap on a Mamba model's requests is to be lifted."""
    from fusedpool.sglang.features.state_slots import cap
    from fusedpool.sglang.startup import coverage, hooks

    if reason := coverage.uncovered_options():
        raise SteppedAside(reason)
    if not cap.may_lift(configurator):
        return False
    if reason := hooks.install(cap.HOOKS):
        raise SteppedAside(reason)
    return True


def _prepare(built: Any, configurator: Any) -> "Takeover | ChainTakeover":
    from fusedpool.pools.selfcheck import check_backend
    from fusedpool.sglang.features.disaggregation import hooks as disaggregation
    from fusedpool.sglang.features.pools.takeover import Takeover, operations_of
    from fusedpool.sglang.features.state_slots import cap
    from fusedpool.sglang.features.state_slots.hooks import HOOKS as SLOT_HOOKS
    from fusedpool.sglang.features.unified.hooks import HOOKS as UNIFIED_HOOKS
    from fusedpool.sglang.features.unified.takeover import ChainTakeover, uncovered_chain
    from fusedpool.sglang.startup import coverage, hooks

    allocator, requests = built.token_to_kv_pool_allocator, built.req_to_token_pool
    backend = os.environ.get(BACKEND) or "auto"
    shared = allocator.pools_share_memory
    if reason := (
        (uncovered_chain if shared else coverage.uncovered_pools)(allocator, requests)
        or coverage.uncovered_model(configurator.model_config, allocator.page_size)
    ):
        raise SteppedAside(reason)
    if difference := check_backend(requests.req_to_token.device, backend, only=operations_of(allocator)):
        raise SteppedAside(f"a kernel failed its check: {difference}")
    takeover = (ChainTakeover if shared else Takeover)(allocator, requests, backend)
    more = UNIFIED_HOOKS if shared else disaggregation.HOOKS if allocator.need_sort else {}
    if reason := hooks.install(hooks.nested(hooks.HOOKS | more, SLOT_HOOKS if cap.cap else {})):
        raise SteppedAside(reason)
    return takeover


def _decline(reason: str | None) -> None:
    assert reason is not None
    _publish(reason)
    _step_aside(reason)


def _ask_other_ranks(reason: str | None) -> str | None:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return reason
    try:
        shared = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(str(next(_rounds)), shared)  # type: ignore[attr-defined]
        reserve = "off" if switched_on(DISABLE_RESERVE) else "on"
        if reason is None and store.compare_set("fusedpool/reserve", "", reserve).decode() != reserve:
            reason = f"{DISABLE_RESERVE} differs between the ranks, which would then admit different requests"
        return agree(store, dist.get_rank(), dist.get_world_size(), reason)
    except Undecided:
        raise
    except Exception as error:
        return reason or f"the ranks could not compare notes: {_one_line(error)}"


def _publish(reason: str | None) -> None:
    """Say in `/server_info` and `/metrics` whether the plugin serves."""

    def add_status(answer: Any, scheduler: Any, *_: Any, **__: Any) -> None:
        rank = getattr(scheduler.token_to_kv_pool_allocator, "rank", None)
        answer.internal_state["fusedpool"] = {
            "active": reason is None,
            "reason": reason,
            **(rank.figures() if rank else {}),
        }

    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType
        from sglang.srt.runtime_context import get_observability

        from fusedpool.sglang.startup.metrics import publish_status

        if get_observability().enable_metrics:
            publish_status(reason)
        HookRegistry.register(STATE_ASKED, add_status, HookType.AFTER, source=HookSource(NAME, NAME))
        HookRegistry.apply_hooks()
    except Exception as error:  # Another version of SGLang may have none of these, and must still start.
        logger.warning("fusedpool cannot publish its status: %s", _one_line(error))


def _ruled_out() -> str | None:
    return DISABLED if switched_on(DISABLE) else untested(sglang_version())


def _step_aside(reason: str) -> None:
    disabled = switched_on(DISABLE)
    logger.log(logging.INFO if disabled else logging.WARNING, "fusedpool inactive: %s", reason)
    if switched_on(STRICT) and not disabled:
        raise SteppedAside(f"FUSEDPOOL_STRICT is set, and fusedpool cannot serve: {reason}")


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
