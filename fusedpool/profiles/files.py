"""Finds the profiles among files and folders, and hands each to its reader by what it holds, not by its name."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from fusedpool.profiles.kineto import GZIP_MAGIC, read_kineto
from fusedpool.profiles.nsys import read_nsys
from fusedpool.profiles.rocprof import process_of, read_rocprof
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
    tally, read = Tally(), dict[Path, str]()
    try:
        found = {file.resolve(): (file, file == path) for path in paths for file in _files_in(path)}
        num_seen = 0
        # Sorted, so that a rocprofv3 process's files come together, and only one timeline is in memory at a time.
        ordered = sorted(found.values(), key=lambda entry: (process_of(entry[0]), entry))
        for _, files in groupby(ordered, lambda entry: process_of(entry[0])):
            shared = Timeline()
            for file, named in files:
                try:
                    read[file] = _read(file, tally, shared)
                except NotAProfile:
                    if named:
                        raise
                _check_one_tool(read)
                num_seen += 1
                on_progress(num_seen / len(found))
            tally.add(shared)
    except OSError as error:
        raise ProfileError(f"cannot read {error.filename or paths[0]}: {error.strerror or error}") from None
    if not read:
        raise NotAProfile(f"{paths[0]} holds no nsys SQLite export, rocprofv3 CSV trace or torch trace")
    return tally.summary(next(iter(read.values())), [str(file) for file in read])


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (file for file in path.rglob("*") if file.name.lower().endswith(_SUFFIXES) and file.is_file())
    elif path.stat() and not path.is_file():
        raise ProfileError(f"{path} is a pipe or a device; save the profile to a file first")
    elif path.suffix in _REPORTS:
        raise ProfileError(f"{path} {_REPORTS[path.suffix]}")
    else:
        yield path


def _read(path: Path, tally: Tally, shared: Timeline) -> str:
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
    read_rocprof(path, shared)
    return "rocprofv3"


def _check_one_tool(read: dict[Path, str]) -> None:
    if read:
        first, last = next(iter(read)), next(reversed(read))
        if read[first] != read[last]:
            raise ProfileError(f"{first} is from {read[first]} and {last} from {read[last]}; name one tool's files")
