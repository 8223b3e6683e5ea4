"""Finds the profiles among files and folders, and hands each to its reader by what it holds, not by its name."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from fusedpool.profiles.readers.database import SQLITE_MAGIC, open_database
from fusedpool.profiles.readers.document import load_document
from fusedpool.profiles.readers.kineto import is_kineto, read_kineto
from fusedpool.profiles.readers.nsys import is_nsys, read_nsys
from fusedpool.profiles.readers.rocprof_csv import read_rocprof_csv, run_of
from fusedpool.profiles.readers.rocprof_db import is_rocpd, read_rocpd
from fusedpool.profiles.readers.rocprof_json import is_rocprof_json, read_rocprof_json
from fusedpool.profiles.readers.text import read_lines
from fusedpool.profiles.repeats import Repeats
from fusedpool.profiles.summary import Summary, Tally
from fusedpool.profiles.timeline import NotAProfile, ProfileError, Timeline

_SUFFIXES = (".sqlite", ".db", ".csv", ".json", ".json.gz")
_JSON = re.compile(r"\s*(\{|\[\s*[][{])")  # how JSON begins, unlike a CSV whose title is in brackets
_ROCPROF_FORMATS = "run rocprofv3 with --output-format rocpd, csv or json"
_REPORTS = {
    ".nsys-rep": "is an Nsight Systems report; summarize the export that `nsys export --type sqlite` makes of it",
    ".ncu-rep": "is an Nsight Compute report, which has no timeline; read it with `ncu --import` or ncu-ui",
    ".pftrace": f"is a Perfetto trace; {_ROCPROF_FORMATS}",
    ".otf2": f"is an OTF2 trace; {_ROCPROF_FORMATS}",
}

_Reader = Callable[[Path], tuple[str, list[Timeline]]]  # gives the tool's name too


def summarize_paths(paths: Sequence[Path], on_progress: Callable[[float], None] = lambda share: None) -> Summary:
    """One summary of all the profiles in `paths`, which must come from one tool."""
    tally, repeats = Tally(), Repeats()
    tools: dict[Path, str] = {}  # of the files that have been read
    originals: dict[Path, Path] = {}  # of the files that repeat others
    try:
        files = sorted({file.resolve(): file for path in paths for file in _files_in(path)}.values())
        named = {path.resolve() for path in paths}
        num_seen = 0
        for reader, group in _groups(files):
            timelines: list[Timeline] = []
            for file in group:
                try:
                    tools[file], timelines = reader(file)
                except NotAProfile:
                    if file.resolve() in named:
                        raise
                _check_one_tool(tools)
                num_seen += 1
                on_progress(num_seen / len(files))
            for timeline in timelines:
                source = next(file for file in group if file in tools)
                if original := repeats.drop(source, timeline):
                    originals.setdefault(source, original)
                tally.add(timeline)
    except OSError as error:
        raise ProfileError(f"cannot read {error.filename or paths[0]}: {error.strerror or error}") from None
    if not tools:
        raise NotAProfile(f"{paths[0]} holds no nsys SQLite export, rocprofv3 trace or torch trace")
    summary = tally.summary(next(iter(tools.values())), [str(file) for file in tools])
    if originals:
        repeat, original = next(iter(originals.items()))
        more = f", and {len(originals) - 1} more repeat others" if len(originals) > 1 else ""
        summary.warnings.append(f"{repeat} repeats {original}{more}; each event is counted once")
    return summary


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (file for file in path.rglob("*") if file.name.lower().endswith(_SUFFIXES) and file.is_file())
    elif path.stat() and not path.is_file():
        raise ProfileError(f"{path} is a pipe or a device; save the profile to a file first")
    elif path.suffix in _REPORTS:
        raise ProfileError(f"{path} {_REPORTS[path.suffix]}")
    else:
        yield path


def _groups(files: Sequence[Path]) -> Iterator[tuple[_Reader, list[Path]]]:
    """The files that must be in memory together. CSVs come last: where a run is in two formats, they hold less."""
    runs: dict[Hashable, list[Path]] = defaultdict(list)
    for path in files:
        with path.open("rb") as file:
            is_database = file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
        if is_database:
            yield _read_database, [path]
        elif _JSON.match("".join(islice(filter(str.strip, read_lines(path)), 2))):
            yield _read_document, [path]
        else:
            runs[run_of(path)].append(path)
    for group in runs.values():
        yield partial(_read_csv, defaultdict(Timeline)), group


def _read_database(path: Path) -> tuple[str, list[Timeline]]:
    with open_database(path) as database:
        if is_nsys(database):
            return "nsys", [read_nsys(database)]
        if is_rocpd(database):
            return "rocprofv3", read_rocpd(database)
    raise NotAProfile(f"{path} is SQLite, but not an Nsight Systems export or rocprofv3's database")


def _read_document(path: Path) -> tuple[str, list[Timeline]]:
    document = load_document(path)
    if is_kineto(document):
        return "torch", read_kineto(path, document)
    if is_rocprof_json(document):
        return "rocprofv3", read_rocprof_json(path, document)
    raise NotAProfile(f"{path} is JSON, but not a torch trace, which has a list of traceEvents, or rocprofv3's")


def _read_csv(processes: defaultdict[str, Timeline], path: Path) -> tuple[str, list[Timeline]]:
    """Gives all that this file and the earlier ones of its run hold."""
    read_rocprof_csv(path, processes)
    return "rocprofv3", list(processes.values())


def _check_one_tool(tools: dict[Path, str]) -> None:
    if tools:
        first, last = next(iter(tools)), next(reversed(tools))
        if tools[first] != tools[last]:
            raise ProfileError(f"{first} is from {tools[first]} and {last} from {tools[last]}; name one tool's files")
