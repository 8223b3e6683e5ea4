"""`python -m benchmarks NAME`. Rows are repeated, judged and printed as those of `fusedpool bench` are."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Annotated

import torch
import typer

from benchmarks import floors, gpu_path, host_lists, markers, sessions
from fusedpool.bench.harness import REPEATS
from fusedpool.bench.operations.compare import FULL, QUICK, Case, compare
from fusedpool.bench.operations.rig import open_rig, why_no_stock
from fusedpool.cli._bench_operations import print_rows
from fusedpool.cli._bench_output import Settings
from fusedpool.cli._terminal import Backend, InputError, JsonFlag, open_device_option, print_columns, print_lines

app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True)

QuickFlag = Annotated[bool, typer.Option("--quick", help="One short timed run, which has no spread.")]
DeviceOption = Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")]


def _settings(device: str, backend: Backend, quick: bool, as_json: bool) -> Settings:
    try:
        return Settings(open_device_option(device).torch_device, backend.value, 1 if quick else REPEATS, as_json)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def _add_overhead(name: str, module: ModuleType, summary: str) -> None:
    """`module` has `measure`, which takes a number of rounds for each run, and `table`."""

    @app.command(name, help=summary)
    def command(quick: QuickFlag = False, as_json: JsonFlag = False) -> None:
        settings = _settings("cpu", Backend.auto, quick, as_json)
        (rows,) = settings.measure([(name, partial(module.measure, 3 if quick else module.ROUNDS))])
        if as_json:
            settings.print_json(rows)
        else:
            print_lines(summary)
            header, *cells = module.table(rows)
            print_columns([header, *cells], "<" + ">" * (len(header) - 1))


def _add_comparison(name: str, cases: Sequence[Case], summary: str, baseline: str | None = None) -> None:
    """`baseline` names the cases' own. Without one, they run against stock SGLang or else plain PyTorch."""

    @app.command(name, help=summary)
    def command(
        device: DeviceOption = "cpu",
        backend: Backend = Backend.auto,
        quick: QuickFlag = False,
        as_json: JsonFlag = False,
    ) -> None:
        settings = _settings(device, backend, quick, as_json)
        stock = baseline is None and why_no_stock() is None
        with open_rig(settings.device, settings.backend, QUICK if quick else FULL, stock=stock) as rig:
            rig = rig._replace(baseline=baseline or rig.baseline)
            rows = settings.measure([(f"{case.work}, {case.setting}", partial(compare, case, rig)) for case in cases])
        if as_json:
            settings.print_json(rows, torch=torch.__version__)
        else:
            print_rows(rows, settings.legend(rig.baseline))


_add_overhead("floors", floors, "Each CPU kernel beside a copy of the bytes that it touches.")
_add_overhead("gpu_path", gpu_path, "The Python that a GPU call runs, with its launch and copy stubbed out.")
_add_comparison("host_lists", host_lists.CASES, "Whole steps beside page ids in host lists, as in vLLM.", "lists")
_add_comparison("markers", markers.CASES, "fill_slots and count_mismatches beside loops over the buffers.", "loop")
_add_comparison("sessions", sessions.CASES, "Closing many sessions at once, beside closing them one at a time.")

if __name__ == "__main__":
    app()
