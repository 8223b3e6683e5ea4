"""Reads an Nsight Systems SQLite export."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fusedpool.profiles.timeline import Call, Copy, Kernel, NotAProfile, ProfileError, Timeline, as_count

_RANGE_TYPES = (59, 60)  # push and pop; start and end
_DEVICE_TO_HOST, _PAGEABLE = 2, 0
_THREAD_BITS = 24  # the low bits of a global id; the rest name the process


def read_nsys(path: Path) -> Timeline:
    try:
        # `as_uri` escapes the ?, # and % that a file name may hold.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda raw: raw.decode(errors="replace")
            return _Export(path, database).timeline()
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's messages quote the damaged bytes.
        raise ProfileError(f"{path} is a damaged SQLite file ({error}); export it again") from None


class _Export:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if "StringIds" not in self._tables:
            raise NotAProfile(
                f"{path} is SQLite, but not an Nsight Systems export: it has no StringIds table"
                " (for rocprofv3, use --output-format csv)"
            )
        self._strings = {key: str(text) for key, text in self._rows("StringIds", ("id", "value"))}

    def timeline(self) -> Timeline:
        timeline = Timeline()
        columns = ("correlationId", "globalPid")
        for start, end, name, number, owner in self._timed("CUPTI_ACTIVITY_KIND_KERNEL", ("demangledName",), columns):
            timeline.kernels.append(Kernel(self._name(name), end - start, _link(owner, number)))

        for start, end, num_bytes, kind, destination, number, owner in self._timed(
            "CUPTI_ACTIVITY_KIND_MEMCPY", (), ("bytes", "copyKind", "dstKind", *columns)
        ):
            to_pageable = (kind, destination) == (_DEVICE_TO_HOST, _PAGEABLE)
            timeline.copies.append(Copy(end - start, _link(owner, number), as_count(num_bytes), to_pageable))

        # This table holds the driver's calls too, which is how Triton and CuPy launch.
        for start, end, name, thread, number in self._timed(
            "CUPTI_ACTIVITY_KIND_RUNTIME", ("nameId", "globalTid"), ("correlationId",)
        ):
            timeline.calls.append(Call(self._name(name), start, end, thread, _link(thread, number)))

        for start, end, kind, thread, text, text_id, payload in self._timed(
            "NVTX_EVENTS", ("eventType", "globalTid"), ("text", "textId", "int64Value")
        ):
            if kind in _RANGE_TYPES:
                timeline.add_range(str(text or self._strings.get(text_id, "")), start, end, thread, payload)
        return timeline

    def _name(self, key: object) -> str:
        return self._strings.get(key, "unnamed")

    def _timed(self, table: str, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Any]:
        for row in self._rows(table, ("start", "end", *needed), optional):
            start, end = row[:2]
            if end is None and table == "NVTX_EVENTS":
                continue  # a mark, or a range that was still open when the capture stopped
            if type(start) is not int or type(end) is not int or end < start:
                raise ProfileError(f"{self._path}: a row of {table} runs from {start!r:.30} to {end!r:.30}")
            yield row

    def _rows(self, table: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Any]:
        """An export leaves out each table that would be empty. Every name here is one of this file's constants."""
        if table not in self._tables:
            return iter(())
        present = {name for (name,) in self._database.execute("SELECT name FROM pragma_table_info(?)", (table,))}
        if missing := [name for name in needed if name not in present]:
            raise ProfileError(f"{self._path}: table {table} has no column {missing[0]}")
        columns = ", ".join(f"[{name}]" if name in present else "NULL" for name in (*needed, *optional))
        return self._database.execute(f"SELECT {columns} FROM {table}")


def _link(global_id: object, correlation: object) -> tuple[int, object] | None:
    """Each process numbers its own calls, so the number alone would join work to another rank's launch."""
    return (global_id >> _THREAD_BITS, correlation) if isinstance(global_id, int) and correlation else None
