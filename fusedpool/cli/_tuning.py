"""What `fusedpool tune` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusedpool.autotune import search
from fusedpool.autotune.summary import Change, Summary
from fusedpool.cli._terminal import print_columns, print_json, print_lines
from fusedpool.pools.selfcheck import check_backend
from fusedpool.runtime.backends import tables_for, variants_for
from fusedpool.runtime.device import Device
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.files import Key, describe_bucket, describe_setting
from fusedpool.tuning.lookup import choose, name_tables
from fusedpool.tuning.settings import ANY_WORK


def describe_tuned(tuned: search.Tuned) -> dict[str, Any]:
    sizes = [
        {
            "backend": outcome.backend,
            "size": outcome.size,
            "default": describe_setting(outcome.default),
            "winner": describe_setting(outcome.winner),
            "speedup": outcome.speedup,
            "candidates": [
                describe_setting(setting) | {f"{name}_us": round(value, 3) for name, value in asdict(score).items()}
                for setting, score in outcome.scores.items()
            ],
        }
        for outcome in tuned.outcomes
    ]
    dropped = [describe_setting(setting) | {"reason": reason} for setting, reason in tuned.dropped.items()]
    return {"sizes": sizes, "dropped": dropped}


def print_tuned(key: Key, results: Sequence[search.Tuned], backend: str) -> None:
    rows = [("operation", "size", "setting", "host us", "device us", "speed-up")]
    for tuned in results:
        for outcome in (outcome for outcome in tuned.outcomes if outcome.backend == backend):
            score = outcome.scores.get(outcome.winner)
            times = (f"{score.host:,.1f}", f"{score.device:,.1f}" if score.device else "-") if score else ("-", "-")
            gain = "default" if outcome.winner == outcome.default else _gain(outcome.speedup)
            rows.append((tuned.operation, f"{outcome.size:,}", str(outcome.winner), *times, gain))
    _print_key(key)
    print_columns(rows, "<><>>>")


def describe_summary(summary: Summary) -> dict[str, Any]:
    changes = [
        asdict(change)
        | {"max_work": None if change.max_work == ANY_WORK else change.max_work}
        | {"was": describe_setting(change.was), "now": describe_setting(change.now)}
        for change in summary.changes
    ]
    return {"changes": changes, "mean_speedup": summary.mean_speedup and round(summary.mean_speedup, 3)}


def print_summary(summary: Summary, num_operations: int, path: Path, seconds: float) -> None:
    tuned = "1 operation" if num_operations == 1 else f"{num_operations} operations"
    if changes := summary.changes:
        print_lines("", f"Changed {len({change.operation for change in changes})} of {tuned}:")
        rows = [(f"  {c.operation}", _sizes(c), f"{c.was} -> {c.now}", _gain(c.speedup)) for c in changes]
        print_columns(rows, "<<<>")
    else:
        print_lines("", f"Changed none of {tuned}.")
    if (mean := summary.mean_speedup) is not None and mean > 1:
        (operation, size), best = max(summary.speedups.items(), key=lambda item: item[1])
        print_lines(
            f"Gain per call over the defaults: {mean:.2f}x (geometric mean of {len(summary.speedups)} timed), "
            f"and at most {best:.2f}x ({operation} at size {size:,})."
        )
    else:
        print_lines("No gain: nothing was clearly faster than a working default.")
    print_lines(f"Saved to {path} after {seconds:,.1f} s. A running server uses it once restarted.")


def _sizes(change: Change) -> str:
    if change.max_work == ANY_WORK:
        return "any size" if change.min_work == 1 else f"sizes from {change.min_work:,}"
    return f"sizes {change.min_work:,} to {change.max_work:,}"


def print_in_use(device: Device, operations: Sequence[str], as_json: bool) -> None:
    key, variants = key_of(device), variants_for("auto", device)
    sources = tables_for(device, variants, check_backend)
    chosen = {operation: choose(sources, operation, variants) for operation in operations}
    origins = {operation: one.source.origin if one.source else "default" for operation, one in chosen.items()}
    if as_json:
        print_json(
            {
                "key": asdict(key),
                "tuning": name_tables(chosen.values()),
                "tables": [{"origin": s.origin, "path": str(s.path), "status": s.status} for s in sources],
                "operations": {
                    operation: {"origin": origins[operation], "buckets": list(map(describe_bucket, one.buckets))}
                    for operation, one in chosen.items()
                },
            }
        )
        return
    _print_key(key)
    print_lines(*(f"{source.origin} table {source.path} {source.status}" for source in sources), "")
    rows = [("operation", "up to", "setting", "from", "speed-up")]
    for operation, one in chosen.items():
        for bucket in one.buckets:
            bound = "any" if bucket.max_work == ANY_WORK else f"{bucket.max_work:,}"
            rows.append((operation, bound, str(bucket.setting), origins[operation], _gain(bucket.speedup)))
    print_columns(rows, "<><<>")


def _print_key(key: Key) -> None:
    hardware = f"{key.device} ({key.architecture}, {key.multiprocessors} processors)"
    print_lines(f"{hardware}; {key.compiler}; source {key.source_hash}", "")


def _gain(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup else "-"
