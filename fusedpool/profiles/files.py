"""Finds the profiles among files and folders, and hands each to its reader by what it holds, not by its name."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from fusedpool.profiles.readers.kineto import GZIP_MAGIC, read_kineto
from fusedpool.profiles.readers.nsys import read_nsys
from fusedpool.profiles.readers.rocprof import process_of, read_rocprof
from fusedpool.profiles.summary import Summary, Tally
from fusedpool.profiles.timeline import NotAProfile, ProfileError, Timeline

_SUFFIXES = (".sqlite", ".csv", ".json", ".json.gz")
_JSON = re.compile(r"\s*(\{|\[\s*[][{])")  # not a title in brackets
_REPORTS = {
    ".nsys-rep": "is an Nsight Systems report; summarize the export that `nsys export --type sqlite` makes of it",
    ".ncu-rep": "is an Nsight Compute report, which has no timeline; read it with `ncu --import` or ncu-ui",
}


def summarize_paths(paths: Sequence[Path], on_progress: Callable[[float], None] = lambda share: None) -> Summary:
    """One summary of all the profiles in `paths`, which must come from one tool."""
    tally = Tally()
    tools: dict[Path, str] = {}  # of the files that have been read
    try:
        files = {file.resolve(): file for path in paths for file in _files_in(path)}.values()
        named = {path.resolve() for path in paths}
        num_seen = 0
        # Sorted, so that a rocprofv3 process's files come together, and only one timeline is in memory at a time.
        for _, group in groupby(sorted(files, key=lambda file: (process_of(file), file)), process_of):
            process = Timeline()
            for file in group:
                try:
                    tools[file] = _read(file, tally, process)
                except NotAProfile:
                    if file.resolve() in named:
                        raise
                _check_one_tool(tools)
                num_seen += 1
                on_progress(num_seen / len(files))
            tally.add(process)
    except OSError as error:
        raise ProfileError(f"cannot read {error.filename or paths[0]}: {error.strerror or error}") from None
    if not tools:
        raise NotAProfile(f"{paths[0]} holds no nsys SQLite export, rocprofv3 CSV trace or torch trace")
    return tally.summary(next(iter(tools.values())), [str(file) for file in tools])


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (file for file in path.rglob("*") if file.name.lower().endswith(_SUFFIXES) and file.is_file())
    elif path.stat() and not path.is_file():
        raise ProfileError(f"{path} is a pipe or a device; save the profile to a file first")
    elif path.suffix in _REPORTS:
        raise ProfileError(f"{path} {_REPORTS[path.suffix]}")
    else:
        yield path


def _read(path: Path, tally: Tally, process: Timeline) -> str:
    """Add a whole timeline to `tally`, or one of rocprofv3's parts to `process`. Gives the tool's name."""
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise NotAProfile(f"{path} is empty")
    if head.startswith(b"SQLite format 3\0"):
        tally.add(read_nsys(path))
        return "nsys"
    if head.startswith(GZIP_MAGIC) or _JSON.match(head.decode(json.detect_encoding(head), "replace")):
        tally.add(read_kineto(path))
        return "torch"
    read_rocprof(path, process)
    return "rocprofv3"


def _check_one_tool(tools: dict[Path, str]) -> None:
    if tools:
        first, last = next(iter(tools)), next(reversed(tools))
        if tools[first] != tools[last]:
            raise ProfileError(f"{first} is from {tools[first]} and {last} from {tools[last]}; name one tool's files")
