"""The entry point. SGLang calls `register` in each of its processes, and `configure` runs on each rank.

Nothing else of SGLang's is hooked or even imported until a rank sizes its pools.
"""

import pkgutil
from typing import Any

from fusedpool.sglang import Method
from fusedpool.sglang.startup import status
from fusedpool.sglang.startup.selection import Selection, one_line

POOLS_BUILT = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure"


def register() -> None:
    """SGLang would log an Exception from here and serve on, so what must stop the server is a SystemExit."""
    if problem := status.misspelt_feature():
        raise SystemExit(problem)
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        pkgutil.resolve_name(POOLS_BUILT)
        HookRegistry.register(POOLS_BUILT, configure, HookType.AROUND)
    except Exception as error:
        selection = Selection()
        selection.turn_all_off(status.ruled_out() or f"the start-up hook did not take: {one_line(error)}")
        selection.log()
        if problem := status.unmet_demand(selection.off):
            raise SystemExit(problem) from error


def configure(original: Method, configurator: Any, *args: Any, **kwargs: Any) -> Any:
    """Size and build the pools. The ranks vote on the features before that, since one changes the sizes, and after."""
    if getattr(configurator, "is_draft_worker", False):
        return original(configurator, *args, **kwargs)  # It shares the target's allocator.
    selection = Selection()
    selection.choose(configurator)
    sizers = list(selection.on.values())
    for feature in sizers:
        feature.before_sizing()
    built = original(configurator, *args, **kwargs)
    selection.prepare(built)
    for feature in sizers:
        if feature not in selection.on.values():
            built = feature.undo_sizing(built)
    selection.commit(built)
    return built
