"""Puts hooks around SGLang's methods, through its own registry. It also has the hooks that all features share."""

import pkgutil
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.features import reclaim
from fusedpool.sglang.protocols import Scheduler
from fusedpool.sglang.startup.catalog import Traits
from fusedpool.sglang.startup.status import NAME

_installed: dict[str, list[Method]] = {}  # by target


def install(*tables: Hooks) -> list[str]:
    """Hook each target once, with the later tables' hooks on the outside. Returns the targets that did not take.

    SGLang only logs a target that is missing, and skips one that another plugin has hooked.
    """
    wanted: dict[str, list[Method]] = {}
    for table in tables:
        for target, hook in table.items():
            if hook not in wanted.setdefault(target, []):
                wanted[target].append(hook)
    originals = {target: found for target in wanted if target not in _installed and (found := _resolve(target))}
    for target, chain in originals.items():
        for hook in wanted[target]:
            chain = partial(hook, chain)
        # SGLang warns of a target with several hooks around it, so they go in as one.
        HookRegistry.register(target, chain, HookType.REPLACE, source=HookSource(NAME, NAME))
    HookRegistry.apply_hooks()
    _installed.update({target: wanted[target] for target in originals if _resolve(target) is not originals[target]})
    return [target for target, hooks in wanted.items() if not set(hooks) <= set(_installed.get(target, ()))]


def common_hooks(traits: Traits) -> Hooks:
    return hooks_on("managers.scheduler.Scheduler", run_event_loop) | reclaim.hooks(traits)


def run_event_loop(original: Method, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
    """Start the features. Each keeps its state on the allocator, which a scheduler, a batch and a cache all name."""
    if features := getattr(scheduler.token_to_kv_pool_allocator, "fusedpool_features", None):
        reclaim.start(scheduler)
        for feature in features:
            feature.start(scheduler)
    return original(scheduler, *args, **kwargs)


def _resolve(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None
