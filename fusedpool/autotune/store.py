"""Writes a tuned table, so that a reader sees the old one or the new one, whatever becomes of the writer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fusedpool.tuning.files import Choices, Key, NewerTable, TunedTable, TunedTableError, format_table, read_table

_LOCK_SECONDS = 60  # It is held only while writing.


class StoreError(Exception):
    """The table cannot be written. The message is one line, written for the user."""


def check_writable(path: Path, key: Key) -> None:
    """Fail now, and not after minutes of tuning."""
    with _locked(path):
        _kept(path, key)
        _draft_of(path).touch()
        _draft_of(path).unlink()


def save(path: Path, key: Key, operations: Mapping[str, Choices], vetted: TunedTable | None = None) -> None:
    """Replace these operations in the table at `path`, and keep the others if it is for `key`, or is `vetted`."""
    with _locked(path):
        text = format_table(TunedTable(key, {**_kept(path, key, vetted), **operations}))
        with _draft_of(path).open("wb") as draft:
            draft.write(text)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(_draft_of(path), path)


def _draft_of(path: Path) -> Path:
    # One name will do under the lock, and what a killed writer leaves is then written over.
    return path.with_suffix(".draft")


def _kept(path: Path, key: Key, vetted: TunedTable | None = None) -> Mapping[str, Choices]:
    if path.is_dir():
        raise StoreError(f"{path} is a folder, where the table should go; remove it")
    try:
        table = read_table(path)
    except NewerTable as problem:
        raise StoreError(f"tuned table {path} {problem}; remove it, or set FUSEDPOOL_TUNED_DIR elsewhere") from None
    except TunedTableError:
        return {}
    return table.operations if table is not None and (table.key == key or table == vetted) else {}


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = path.with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise StoreError(f"another process has held {lock} for {_LOCK_SECONDS} s") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StoreError(
            f"cannot write a table in {path.parent}: {cause}; set FUSEDPOOL_TUNED_DIR to a folder that you can write"
        ) from None
