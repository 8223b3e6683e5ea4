"""`fusedpool bench`."""

from dataclasses import asdict
from typing import Annotated

import torch
import typer
from typer import Option

from fusedpool.bench.cases import CASES, OPERATIONS
from fusedpool.bench.runner import WorkDiffers, describe_device, open_rig, run_cases
from fusedpool.bench.side import LIVE_REQUESTS, LIVE_TOKENS, POOL_TOKENS
from fusedpool.bench.stock import StockUnavailable, load_sglang
from fusedpool.bench.table import summary_lines, table_lines
from fusedpool.bench.timing import FULL, QUICK
from fusedpool.cli._terminal import InputError, JsonFlag, console, print_error, print_json, progress, warn
from fusedpool.cli.replay import Backend
from fusedpool.kernels.device import resolve_device
from fusedpool.pools.page import PagePool


def bench(
    operations: Annotated[
        list[str] | None,
        Option("--op", metavar="NAME", help=f"Run only this operation; repeat for more: {', '.join(OPERATIONS)}."),
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="Where both sides run: cpu, cuda or cuda:N.")] = "cpu",
    backend: Annotated[Backend, Option(case_sensitive=False, help="Which kernels run.")] = Backend.auto,
    quick: Annotated[bool, Option("--quick", help="The same work with fewer samples, so with more noise.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time each operation beside stock SGLang, or beside plain PyTorch where SGLang 1.0.1 is absent.

    Exits with 1 if the two sides did not do the same work. A missed target is shown, and is not an error.

    \b
    Examples:
      fusedpool bench
      fusedpool bench --op evict --op free --quick --json
    """
    for operation in operations or ():
        if operation not in OPERATIONS:
            raise InputError(f"there is no operation {operation!r}; choose from {', '.join(OPERATIONS)}")
    cases = [case for case in CASES if not operations or case.operation in operations]
    try:
        resolved = resolve_device(device)
    except ValueError as error:
        raise InputError(str(error)) from None
    chosen = PagePool(1, device=resolved, backend=backend.value).stats().backend  # refuses before SGLang's slow import
    try:
        sglang = load_sglang()
    except StockUnavailable as reason:
        sglang = None
        warn(f"{reason}, so the baseline is plain PyTorch and no target applies")

    with open_rig(resolved, backend.value, sglang) as rig, progress("measuring", len(cases)) as on_progress:
        try:
            rows = run_cases(cases, rig, QUICK if quick else FULL, on_progress)
        except WorkDiffers as error:
            print_error(f"no times are shown, since a check failed in {error}")
            raise typer.Exit(1) from None

    hardware = describe_device(resolved)
    if as_json:
        print_json(
            {
                "device": str(resolved),
                "hardware": hardware,
                "backend": chosen,
                "torch": torch.__version__,
                "sglang": sglang.version if sglang else None,
                "quick": quick,
                "rows": [asdict(row) for row in rows],
            }
        )
        return
    against, column = (f"stock SGLang {sglang.version}", "stock") if sglang else ("plain PyTorch (not SGLang)", "plain")
    lines = [
        f"{resolved} ({hardware}), one thread, {chosen} back end, torch {torch.__version__}",
        f"pools of {POOL_TOKENS:,} tokens (10M: ten times that), {LIVE_REQUESTS} requests of {LIVE_TOKENS:,} live",
        "",
        *table_lines(rows, column),
        "",
        *summary_lines(rows, column),
    ]
    console().print(f"fusedpool beside {against}{', quick run' * quick}", style="bold", soft_wrap=True)
    console().print("\n".join(lines), soft_wrap=True)
