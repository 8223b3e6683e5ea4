"""The plugin's series in `/metrics`. Every rank writes its own."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_parallel

from fusedpool.kernels.layout import Fault

_COUNTERS = {
    "recomputed_requests": "Requests that were retracted after a fault, to be computed again.",
    "resets": "Times that the pools and the prefix cache were emptied after a fault.",
    "skipped_checkpoints": "Mamba checkpoints that were not written, or were given up, for want of a slot.",
    "launches": "Kernel launches by the pools.",
    "host_syncs": "Times that the host waited for the pools.",
}


def _rank() -> dict[str, int]:
    parallel = get_parallel()
    return {"dp_rank": parallel.dp_rank or 0, "pp_rank": parallel.pp_rank, "tp_rank": parallel.tp_rank}


@cache
def _family(metric: str, name: str, meaning: str, *labels: str) -> Any:
    import prometheus_client  # Only now: SGLang has named the folder that its processes share by then.

    options = {"multiprocess_mode": "mostrecent"} if metric == "Gauge" else {}
    return getattr(prometheus_client, metric)(f"fusedpool_{name}", meaning, [*_rank(), *labels], **options)


def _series(metric: str, name: str, meaning: str, **labels: str) -> Any:
    return _family(metric, name, meaning, *labels).labels(**_rank(), **labels)


def publish_status(reason: str | None, features: Mapping[str, str | None]) -> None:
    """`reason` says why no feature serves, and `features` why each one is off."""
    meaning = "1 where any feature of fusedpool serves. Otherwise 0, with the reason."
    _series("Gauge", "active", meaning, reason=reason or "").set(reason is None)
    for feature, why in features.items():
        meaning = "1 for a feature that serves. Otherwise 0, with the reason."
        _series("Gauge", "feature", meaning, feature=feature, reason=why or "").set(why is None)


class Metrics:
    def __init__(self) -> None:
        meaning = "Faults that the pools met. Those of one kind that are found together count once."
        kinds = [kind.name.lower() for kind in Fault]
        self._counters = {kind: _series("Counter", "faults", meaning, kind=kind) for kind in kinds}
        self._counters |= {name: _series("Counter", name, meaning) for name, meaning in _COUNTERS.items()}
        self._counted = dict.fromkeys(self._counters, 0)
        self._reserve = _series("Gauge", "reserve_tokens", "Tokens that admission last left for running requests.")
        self._most_running = _series("Gauge", "max_running_requests", "How many requests may run at once.")
        self._reasons: dict[str, int] = {}  # a 0 for each reason that requests have ever waited for

    def publish(self, figures: Mapping[str, Any]) -> None:
        self._reserve.set(figures["reserve_tokens"])
        self._most_running.set(figures["max_running_requests"])
        for pool, share in figures["occupancy"].items():
            meaning = "The share of a pool that is neither free nor evictable."
            _series("Gauge", "occupancy", meaning, pool=pool).set(share)
        self._reasons |= dict.fromkeys(figures["waiting"], 0)
        for reason, count in (self._reasons | figures["waiting"]).items():
            meaning = "Queued requests, by what holds up the first."
            _series("Gauge", "waiting_requests", meaning, reason=reason).set(count)
        totals = {name: figures[name] for name in _COUNTERS} | figures["faults"]
        for name, total in totals.items():
            self._counters[name].inc(total - self._counted[name])
        self._counted |= totals
