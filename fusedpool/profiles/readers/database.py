"""Reads the SQLite files of Nsight Systems and rocprofv3, which are never written to."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fusedpool.profiles.timeline import ProfileError

SQLITE_MAGIC = b"SQLite format 3\0"


class Database:
    """Every table and column that is asked for is a constant of its reader, never text from the file."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self._connection = path, connection
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        self.tables = {name for (name,) in connection.execute(query)}

    def rows(self, table: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Any]:
        """The rows of `table`, or none if it is absent: an nsys export leaves out its empty tables."""
        if table not in self.tables:
            return iter(())
        present = {name for (name,) in self._connection.execute("SELECT name FROM pragma_table_info(?)", (table,))}
        if missing := [name for name in needed if name not in present]:
            raise ProfileError(f"{self.path}: table {table} has no column {missing[0]}")
        columns = ", ".join(f"[{name}]" if name in present else "NULL" for name in (*needed, *optional))
        return self._connection.execute(f"SELECT {columns} FROM {table}")

    def spans(
        self, table: str, needed: Sequence[str], optional: Sequence[str] = (), *, may_be_open: bool = False
    ) -> Iterator[Any]:
        """Rows that begin with a sound `start` and `end`. With `may_be_open`, those with no end are passed over."""
        for row in self.rows(table, ("start", "end", *needed), optional):
            start, end = row[:2]
            if end is None and may_be_open:
                continue
            if type(start) is not int or type(end) is not int or end < start:
                raise ProfileError(f"{self.path}: a row of {table} runs from {start!r:.30} to {end!r:.30}")
            yield row


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    try:
        # `as_uri` escapes the ?, # and % that a file name may hold.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            yield Database(path, connection)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's messages quote the damaged bytes.
        raise ProfileError(f"{path} is a damaged SQLite file ({error}); export it again") from None
