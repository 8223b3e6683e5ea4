"""The plugin's series in `/metrics`. Every rank writes its own."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_parallel

from fusedpool.kernels.layout import Fault

_GAUGES = {
    "active": "1 where any feature of fusedpool serves. Otherwise 0, with the reason.",
    "feature": "1 for a feature that serves. Otherwise 0, with the reason.",
    "reserve_tokens": "Tokens that admission last left for running requests.",
    "max_running_requests": "How many requests may run at once.",
    "occupancy": "The share of a pool that is neither free nor evictable.",
    "waiting_requests": "Queued requests, by what holds up the first.",
}
_COUNTERS = {
    "faults": "Faults that the pools met. Those of one kind that are found together count once.",
    "recomputed_requests": "Requests that were retracted after a fault, to be computed again.",
    "resets": "Times that the pools and the prefix cache were emptied after a fault.",
    "skipped_checkpoints": "Mamba checkpoints that were not written, or were given up, for want of a slot.",
    "launches": "Kernel launches by the pools.",
    "host_syncs": "Times that the host waited for the pools.",
}


@cache
def _family(name: str, *labels: str) -> Any:
    import prometheus_client  # Only now: SGLang has named the folder that its processes share by then.

    if name in _COUNTERS:
        return prometheus_client.Counter(f"fusedpool_{name}", _COUNTERS[name], labels)
    return prometheus_client.Gauge(f"fusedpool_{name}", _GAUGES[name], labels, multiprocess_mode="mostrecent")


@cache
def _series(name: str, **labels: str) -> Any:
    parallel = get_parallel()
    rank = {"dp_rank": parallel.dp_rank or 0, "pp_rank": parallel.pp_rank, "tp_rank": parallel.tp_rank}
    return _family(name, *rank, *labels).labels(**rank, **labels)


class Metrics:
    """`reason` says why no feature serves, and `features` why each one is off."""

    def __init__(self, reason: str | None, features: Mapping[str, str | None]) -> None:
        _series("active", reason=reason or "").set(reason is None)
        for feature, why in features.items():
            _series("feature", feature=feature, reason=why or "").set(why is None)
        self._counted: dict[Any, int] = {}  # by series
        self._waiting: dict[str, int] = {}  # by each reason that requests have ever waited for

    def publish(self, figures: Mapping[str, Any]) -> None:
        for name in "reserve_tokens", "max_running_requests":
            _series(name).set(figures[name])
        for pool, share in figures["occupancy"].items():
            _series("occupancy", pool=pool).set(share)
        self._waiting = dict.fromkeys(self._waiting, 0) | figures["waiting"]
        for reason, count in self._waiting.items():
            _series("waiting_requests", reason=reason).set(count)
        totals = {_series(name): figures[name] for name in _COUNTERS if name != "faults"}
        for kind in (fault.name.lower() for fault in Fault):
            totals[_series("faults", kind=kind)] = figures["faults"].get(kind, 0)
        for series, total in totals.items():
            series.inc(total - self._counted.get(series, 0))
        self._counted = totals
