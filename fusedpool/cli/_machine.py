"""Failures of the machine that can end any command: a full disk, a closed pipe, a lack of memory."""

import os
import re
from contextlib import suppress
from typing import TextIO

import torch

# torch's CPU allocator raises a plain RuntimeError, as do C++'s and the GPU runtimes' through it.
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|bad_alloc|out of memory")


def describe_failure(error: BaseException) -> str | None:
    """One line for a failure of the machine. None for anything else, which is a bug and keeps its traceback."""
    if isinstance(error, SystemExit) and isinstance(error.__context__, BrokenPipeError):
        error = error.__context__  # typer and rich exit with 1, which here means a failed check.
    if isinstance(error, BrokenPipeError):
        return "the pipe was closed before all the output was written"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else f"cannot go on: {error.strerror}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    ):
        detail = str(error).strip().partition("\n")[0]
        return f"out of memory{f' ({detail})' if detail else ''}; free some, or ask for less"
    return None


def drop_unwritable_output(*streams: TextIO | None) -> None:
    """Python flushes its streams once more as it exits, and would report the same failure again."""
    for stream in filter(None, streams):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
