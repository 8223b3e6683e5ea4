"""Reads rocprofv3's default output, a rocpd database, through the views that its schema's versions share."""

import json
from collections.abc import Iterator
from contextlib import suppress

from fusedpool.profiles.readers.database import Database
from fusedpool.profiles.readers.rocprof import Span
from fusedpool.profiles.timeline import Event, ProfileError

_VIEWS = ("regions", "kernels", "memory_copies")


def recognizes(database: Database) -> bool:
    return "rocpd_region" in database.tables or database.tables.issuperset(_VIEWS)


def read(database: Database) -> Iterator[Event]:
    if missing := [view for view in _VIEWS if view not in database.tables]:
        raise ProfileError(f"{database.path} is a rocpd database with no view named {missing[0]}")
    # `rocpd merge` puts several processes in a file, each with its guid. `corr_id` is the program's own number.
    linked = ("guid", "stack_id")
    regions = database.spans("regions", (*linked, "category", "name", "tid"), ("extdata",))
    for *span, category, name, thread, extra in regions:
        text = _message(extra) if str(category).startswith("MARKER") else None
        yield from Span(*span).region(str(category), str(text or name), thread)
    for *span, name in database.spans("kernels", (*linked, "name")):
        yield Span(*span).kernel(str(name))
    for *span, size in database.spans("memory_copies", linked, ("size",)):
        yield Span(*span).copy(size)


def _message(extra: str) -> object:
    """A range's text. In older releases its `name` is only that of the call."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return json.loads(extra)["message"]
    return None
