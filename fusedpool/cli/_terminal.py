"""What commands share: common options, errors, warnings, tables, JSON and progress."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print one JSON object on standard output, and all else on standard error.")
]


class Backend(StrEnum):
    auto = "auto"
    cpu = "cpu"
    reference = "reference"
    triton = "triton"
    cuda = "cuda"
    hip = "hip"


class InputError(Exception):
    """Bad input. A command raises it; `main` prints it as one line and exits with status 2."""


def print_error(message: str) -> None:
    _print_line(f"error: {message}")


def warn(message: str) -> None:
    _print_line(f"warning: {message}")


def _print_line(message: str) -> None:
    # Not through rich, which wraps. A file name or a cell may hold line breaks and terminal escapes.
    line = " ".join(part.strip() for part in message.splitlines())
    print("".join(char if char.isprintable() else repr(char)[1:-1] for char in line), file=sys.stderr)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, stderr: bool = False) -> None:
    """Print labels in the first column and figures, aligned right, in the others."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(header))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console(stderr=stderr).print(table)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many of `total` are done. It draws a bar only at a terminal."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done)
