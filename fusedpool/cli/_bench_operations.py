"""`fusedpool bench` without `--scheduler`: single operations."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch

from fusedpool.bench.harness import MET, MISSED, UNCLEAR
from fusedpool.bench.operations.allocator import LIVE_REQUESTS, LIVE_TOKENS, POOL_TOKENS
from fusedpool.bench.operations.compare import FULL, QUICK, Case, Row, compare
from fusedpool.bench.operations.rig import open_rig, why_no_stock
from fusedpool.cli._bench_output import Settings, gain_cell, pair_cell, target_cell
from fusedpool.cli._terminal import print_columns, print_lines, warn
from fusedpool.sglang.startup.status import sglang_version


def bench_operations(cases: Sequence[Case], settings: Settings, *, kernels: str, quick: bool) -> None:
    """`kernels` is the back end that `settings.backend` resolves to."""
    if no_stock := why_no_stock():
        warn(f"{no_stock}, so the baseline is plain PyTorch and no target applies")
    with open_rig(settings.device, settings.backend, QUICK if quick else FULL, stock=not no_stock) as rig:
        rows = settings.measure([(f"{case.operation}, {case.setting}", partial(compare, case, rig)) for case in cases])
    version = None if no_stock else sglang_version()
    if settings.as_json:
        settings.print_json(rows, backend=kernels, torch=torch.__version__, sglang=version, quick=quick)
        return
    against = f"stock SGLang {version}" if version else "plain PyTorch (not SGLang)"
    print_lines(f"fusedpool beside {against}{', quick run' if quick else ''}", style="bold")
    print_lines(
        f"{settings.device} ({settings.hardware}), one thread, {kernels} back end, torch {torch.__version__}",
        f"pools of {POOL_TOKENS:,} tokens (10M: ten times that), {LIVE_REQUESTS} requests of {LIVE_TOKENS:,} live",
        "",
    )
    print_rows(rows, settings.legend("stock" if version else "plain"))


def print_rows(rows: Sequence[Row], legend: str) -> None:
    on_gpu = rows[0].ours.device_us is not None
    table = [["", "host us", "gain", "target", "launches", "syncs", "GPU us" if on_gpu else ""]]
    for (operation, work), group in groupby(rows, lambda row: (row.operation, row.work)):
        table += [[f"{operation}: {work}"], *map(_cells, group)]
    print_columns(table, "<>><>>>")
    print_lines("", legend, *_summary(rows))


def _cells(row: Row) -> list[str]:
    baseline, ours = row.baseline, row.ours
    return [
        f" {row.setting}",
        pair_cell(baseline.host_us, ours.host_us, ",.1f"),
        gain_cell(row.gain),
        target_cell(row.target, row.verdict),
        pair_cell(baseline.launches, ours.launches),
        pair_cell(baseline.host_syncs, ours.host_syncs),
        pair_cell(baseline.device_us, ours.device_us, ",.1f") if ours.device_us else "",
    ]


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    if judged := [row for row in rows if row.verdict is not None]:
        met, missed, unclear = ([row for row in judged if row.verdict == one] for one in (MET, MISSED, UNCLEAR))
        yield f"Targets met: {len(met)} of {len(judged)}. Missed: {_names(missed)}. Unclear: {_names(unclear)}."
    yield f"Slower than the baseline: {_names([row for row in rows if row.gain.median < 1])}."


def _names(rows: Sequence[Row]) -> str:
    return ", ".join(f"{row.operation} ({row.setting})" for row in rows) or "none"
