"""Finds the profiles among files and folders, and hands each to its reader by what it holds, not by its name."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fusedpool.profiles.readers import kineto, nsys, rocprof_csv, rocprof_db, rocprof_json
from fusedpool.profiles.readers.database import SQLITE_MAGIC, open_database
from fusedpool.profiles.readers.text import read_json, read_lines
from fusedpool.profiles.repeats import Repeats
from fusedpool.profiles.summary import Summary, Tally
from fusedpool.profiles.timeline import Event, NotAProfile, ProfileError

_SUFFIXES = (".sqlite", ".db", ".csv", ".json", ".json.gz")
_JSON = re.compile(r"\s*(\{|\[\s*[][{])")  # how JSON begins, unlike a CSV whose title is in brackets
_ROCPROF_FORMATS = "run rocprofv3 with --output-format rocpd, csv or json"
_REPORTS = {
    ".nsys-rep": "is an Nsight Systems report; summarize the export that `nsys export --type sqlite` makes of it",
    ".ncu-rep": "is an Nsight Compute report, which has no timeline; read it with `ncu --import` or ncu-ui",
    ".pftrace": f"is a Perfetto trace; {_ROCPROF_FORMATS}",
    ".otf2": f"is an OTF2 trace; {_ROCPROF_FORMATS}",
}

_Reader = Callable[[Path], tuple[str, list[Event]]]  # gives the tool's name too


def summarize_paths(paths: Sequence[Path], on_progress: Callable[[float], None] = lambda share: None) -> Summary:
    """One summary of all the profiles in `paths`, which must come from one tool."""
    tally, repeats = Tally(), Repeats()
    tools: dict[Path, str] = {}  # of the files that have been read
    try:
        files = sorted({file.resolve(): file for path in paths for file in _files_in(path)}.values())
        named, groups = {path.resolve() for path in paths}, list(_groups(files))
        for num_done, (reader, group) in enumerate(groups, 1):
            events = []
            for file in group:
                try:
                    tools[file], found = reader(file)
                    _check_one_tool(tools)
                    events += found
                except NotAProfile:
                    if file.resolve() in named:
                        raise
            # A copy such as "out_kernel_trace (1).csv" is in its original's group.
            for timeline in _by_process(dict.fromkeys(events) if reader is _read_csv else events):
                tally.add(repeats.not_yet_counted(next(file for file in group if file in tools), timeline))
            on_progress(num_done / len(groups))
    except OSError as error:
        raise ProfileError(f"cannot read {error.filename or paths[0]}: {error.strerror or error}") from None
    if not tools:
        raise NotAProfile(f"{paths[0]} holds no nsys SQLite export, rocprofv3 trace or torch trace")
    summary = tally.summary(next(iter(tools.values())), [str(file) for file in tools])
    if repeats.originals:
        (repeat, original), *others = repeats.originals.items()
        more = f", and {len(others)} more repeat others" if others else ""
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
            runs[rocprof_csv.run_of(path)].append(path)
    for group in runs.values():
        yield _read_csv, group


def _read_database(path: Path) -> tuple[str, list[Event]]:
    with open_database(path) as database:
        if nsys.recognizes(database):
            return "nsys", list(nsys.read(database))
        if rocprof_db.recognizes(database):
            return "rocprofv3", list(rocprof_db.read(database))
    raise NotAProfile(f"{path} is SQLite, but not an Nsight Systems export or rocprofv3's database")


def _read_document(path: Path) -> tuple[str, list[Event]]:
    document = read_json(path)
    if kineto.recognizes(document):
        return "torch", list(kineto.read(path, document))
    if rocprof_json.recognizes(document):
        return "rocprofv3", rocprof_json.read(path, document)
    raise NotAProfile(f"{path} is JSON, but not a torch trace, which has a list of traceEvents, or rocprofv3's")


def _read_csv(path: Path) -> tuple[str, list[Event]]:
    return "rocprofv3", list(rocprof_csv.read(path))


def _by_process(events: Iterable[Event]) -> Iterable[list[Event]]:
    timelines = defaultdict(list)
    for event in events:
        timelines[event.process].append(event)
    return timelines.values()


def _check_one_tool(tools: dict[Path, str]) -> None:
    first, last = next(iter(tools)), next(reversed(tools))
    if tools[first] != tools[last]:
        raise ProfileError(f"{first} is from {tools[first]} and {last} from {tools[last]}; name one tool's files")
