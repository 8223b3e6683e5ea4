"""The parts of a trace that a plan replays, and what its requests are taken to ask for."""

import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.config import Config, context_needs
from fusedpool.replay.report import Timeline
from fusedpool.replay.trace import NO_LIMIT, ReplayError, Trace

_NEAR_PEAK = 0.7


def within_context(trace: Trace, config: Config, limit: int) -> Trace:
    """Without the requests that are too long for the model, which SGLang refuses at any size."""
    if trace.caps is not None:  # A client may have asked for all the output that another model's context had room for.
        over = np.maximum(context_needs(trace, config) - limit, 0)
        trace = replace(trace, caps=np.minimum(trace.caps, np.maximum(trace.caps - over, trace.outputs.clip(1))))
    kept = context_needs(trace, config) <= limit
    cause = f"longer than the model's context of {limit:,} tokens, with the output that they ask for"
    if not kept.any():
        raise ReplayError(f"all the requests of {trace.name} are {cause}")
    if not kept.all():
        warnings.warn(f"{(~kept).sum():,} of {len(trace):,} requests are left out, being {cause}", stacklevel=2)
    return only(trace, kept)


def with_unknown_caps(trace: Trace, cap: int) -> Trace:
    """Give `cap` to the requests whose limit the log does not tell: NO_LIMIT at worst, or 0 for just their output."""
    if trace.unknown_caps is None:
        return trace
    return replace(trace, caps=np.where(trace.unknown_caps, cap, 0 if trace.caps is None else trace.caps))


def describe_caps(trace: Trace, config: Config) -> str:
    """Where the requests' limits on their output came from."""
    caps = config.caps(trace)
    num_logged = 0 if trace.caps is None else int((trace.caps > 0).sum())
    counts = {
        "from the log": num_logged,
        f"{config.max_new_tokens or 0:,}": int((caps > 0).sum()) - num_logged,
        "no limit (the worst case; see --max-new-tokens)": int((caps == NO_LIMIT).sum()),
        "just the output, with ignore_eos (the best case; see --max-new-tokens)": int((caps == 0).sum()),
    }
    return "; ".join(
        limit if count == len(trace) else f"{limit} for {count:,} of the requests"
        for limit, count in counts.items()
        if count
    )


def first_share(trace: Trace, schedulers: int) -> Trace:
    """The requests of the first of several schedulers, to which SGLang deals them in turn."""
    return only(trace, np.arange(len(trace)) % schedulers == 0)


def rushes(trace: Trace, timeline: Timeline) -> NDArray[np.bool_]:
    """Marks the requests of each stretch between idle moments with a retraction or nearly the longest queue."""
    idle = (timeline["running"] == 0) & (timeline["waiting"] == 0)
    long_queue = timeline["waiting"] > _NEAR_PEAK * timeline["waiting"].max(initial=0)
    busy = long_queue | (np.diff(timeline["retractions"], prepend=0) > 0)
    # Stretches are numbered by the idle moments before them.
    return np.isin(np.searchsorted(timeline["seconds"][idle], trace.arrivals, side="right"), idle.cumsum()[busy])


def only(trace: Trace, kept: NDArray[np.bool_]) -> Trace:
    return trace if kept.all() else trace.take(np.flatnonzero(kept))
