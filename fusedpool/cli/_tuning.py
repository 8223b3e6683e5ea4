"""What `fusedpool tune` prints."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fusedpool.autotune.buckets import Change
from fusedpool.autotune.search import Outcome, Tuned
from fusedpool.cli._terminal import print_columns, print_json, print_lines
from fusedpool.pools.selfcheck import check_backend
from fusedpool.runtime.backends import tables_for, variants_for
from fusedpool.runtime.device import Device
from fusedpool.runtime.identity import key_of
from fusedpool.tuning.files import Key, describe_bucket, describe_setting
from fusedpool.tuning.lookup import choose, name_tables
from fusedpool.tuning.settings import ANY_WORK


class Report(NamedTuple):
    """A run of the tuner. Its changes and gains are those of `backend`."""

    key: Key
    path: Path
    seconds: float
    backend: str
    results: Sequence[Tuned]
    changes: Sequence[Change]

    def print(self, as_json: bool) -> None:
        gains = {
            f"{tuned.operation} at size {size:,}": gain
            for tuned in self.results
            for size, gain in tuned.speedups(self.backend).items()
        }
        mean = statistics.geometric_mean(gains.values()) if gains else None
        if as_json:
            self._print_json(mean and round(mean, 3))
            return
        self._print_tables()
        if mean and mean > 1:
            best = max(gains, key=gains.__getitem__)
            print_lines(
                f"Gain per call over the defaults: {mean:.2f}x (geometric mean of {len(gains)} timed), "
                f"and at most {gains[best]:.2f}x ({best})."
            )
        else:
            print_lines("No gain: nothing was clearly faster than a working default.")
        print_lines(f"Saved to {self.path} after {self.seconds:,.1f} s. A running server uses it once restarted.")

    def _print_json(self, mean_speedup: float | None) -> None:
        operations = {
            tuned.operation: {
                "sizes": list(map(_describe, tuned.outcomes)),
                "dropped": [describe_setting(setting) | {"reason": why} for setting, why in tuned.dropped.items()],
            }
            for tuned in self.results
        }
        summary = {"changes": [change._asdict() for change in self.changes], "mean_speedup": mean_speedup}
        about = {"key": asdict(self.key), "table": str(self.path), "seconds": self.seconds}
        print_json({**about, "operations": operations, "summary": summary}, describe_setting)

    def _print_tables(self) -> None:
        rows = [("operation", "size", "setting", "host us", "device us", "speed-up")]
        for tuned in self.results:
            for outcome in (outcome for outcome in tuned.outcomes if outcome.backend == self.backend):
                host, device, _ = outcome.scores.get(outcome.winner, (0, 0, 0))
                gain = "default" if outcome.winner == outcome.default else _gain(outcome.speedup)
                rows.append((tuned.operation, f"{outcome.size:,}", str(outcome.winner), _us(host), _us(device), gain))
        _print_key(self.key)
        print_columns(rows, "<><>>>")
        changed = len({change.operation for change in self.changes})
        of_all = "1 operation" if len(self.results) == 1 else f"{len(self.results)} operations"
        print_lines("", f"Changed {changed} of {of_all}:" if changed else f"Changed none of {of_all}.")
        lines = [(f"  {c.operation}", _sizes(c), f"{c.was} -> {c.now}", _gain(c.speedup)) for c in self.changes]
        print_columns(lines, "<<<>")


def _describe(outcome: Outcome) -> dict[str, Any]:
    candidates = [
        describe_setting(setting) | {f"{name}_us": round(value, 3) for name, value in timing._asdict().items()}
        for setting, timing in outcome.scores.items()
    ]
    figures = {name: getattr(outcome, name) for name in ("backend", "size", "default", "winner", "speedup")}
    return {**figures, "candidates": candidates}


def _sizes(change: Change) -> str:
    if change.max_work is None:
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


def _us(microseconds: float) -> str:
    return f"{microseconds:,.1f}" if microseconds else "-"
