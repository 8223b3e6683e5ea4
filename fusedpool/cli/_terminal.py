"""What commands share: common options, errors, warnings, tables, JSON and progress."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from fusedpool.runtime.backends import BACKENDS
from fusedpool.runtime.device import Device, open_device

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print one JSON object on standard output, and all else on standard error.")
]


class Choice(str, Enum):
    """The values of an option, which print as they are typed."""

    __str__ = str.__str__


if TYPE_CHECKING:  # mypy cannot see the members of an enum that is made from a variable.

    class Backend(Choice):
        auto = "auto"

else:
    Backend = Choice("Backend", {name: name for name in BACKENDS})


class InputError(Exception):
    """Bad input. A command raises it; `main` prints it as one line and exits with status 2."""


class CheckFailed(Exception):
    """The command ran, and found something wrong. `main` prints it as one line and exits with status 1."""


def open_device_option(name: str | None) -> Device:
    """What `--device` names, or else the GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return open_device(name)
    except ValueError as error:
        raise InputError(str(error)) from None


def choose_names(noun: str, named: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """What a repeated option such as `--op` names, or else all that is `known`."""
    for name in named or ():
        if name not in known:
            raise InputError(f"there is no {noun} {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(named or known))


def print_error(message: str) -> None:
    _print_notice(f"error: {message}")


def warn(message: str) -> None:
    _print_notice(f"warning: {message}")


def _print_notice(message: str) -> None:
    # Not through rich, which wraps. If standard error is full or closed, the exit status still tells.
    with suppress(OSError):
        print(printable(" ".join(part.strip() for part in message.splitlines())), file=sys.stderr)


def printable(text: str) -> str:
    """A file name or a cell may hold line breaks, terminal escapes and bytes that are not text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_json(result: Mapping[str, Any], describe: Callable[[Any], object] = asdict) -> None:
    """`describe` gives the form of a value that JSON has none for."""
    print(json.dumps(result, allow_nan=False, default=describe))


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_lines(*lines: str, style: str | None = None) -> None:
    """Print each as one line, however long it is and whatever it holds."""
    console().print("\n".join(map(printable, lines)), style=style, soft_wrap=True)


def print_columns(rows: Sequence[Sequence[str]], aligns: str) -> None:
    """Print rows that are too wide for `print_table`, which would fold them.

    `aligns` has a < or > for each column. A row of one cell is a heading, and may run across the columns.
    """
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True)]
    for row in rows:
        cells = (f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=False))
        print_lines("  ".join(cells).rstrip())


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print labels in the first column and figures, aligned right, in the others."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(header))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function that takes how many of `total` are done, or else counts one. A terminal gets a bar."""
    if not sys.stderr.isatty():
        yield lambda done=None: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done=None: bar.update(task, advance=1, completed=done)
