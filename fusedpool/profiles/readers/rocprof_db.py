"""Reads rocprofv3's default output, a rocpd database, through the views that its schema's versions share."""

import json
from collections import defaultdict
from contextlib import suppress

from fusedpool.profiles.readers.database import Database
from fusedpool.profiles.readers.rocprof import add_kernel, add_region
from fusedpool.profiles.timeline import Copy, ProfileError, Timeline, as_count

_VIEWS = ("regions", "kernels", "memory_copies")


def is_rocpd(database: Database) -> bool:
    return "rocpd_region" in database.tables or database.tables.issuperset(_VIEWS)


def read_rocpd(database: Database) -> list[Timeline]:
    """One timeline for each process, of which `rocpd merge` puts several in a file."""
    if missing := [view for view in _VIEWS if view not in database.tables]:
        raise ProfileError(f"{database.path} is a rocpd database with no view named {missing[0]}")
    processes: dict[object, Timeline] = defaultdict(Timeline)
    linked = ("guid", "stack_id")  # `corr_id` is the program's own number, and mostly 0.
    for start, end, guid, link, category, name, thread, extra in database.spans(
        "regions", (*linked, "category", "name", "tid"), ("extdata",)
    ):
        text = _message(extra) if str(category).startswith("MARKER") else None
        add_region(processes[guid], str(category), str(text or name), start, end, thread, link)
    for start, end, guid, link, name in database.spans("kernels", (*linked, "name")):
        add_kernel(processes[guid], str(name), start, end, link)
    for start, end, guid, link, size in database.spans("memory_copies", linked, ("size",)):
        processes[guid].copies.append(Copy(start, end, link or None, as_count(size), False))
    return list(processes.values())


def _message(extra: str) -> object:
    """A range's text. In older releases its `name` is only that of the call."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return json.loads(extra)["message"]
    return None
