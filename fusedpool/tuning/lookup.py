"""Finds the settings for a device: in the user's table, else in a shipped one, else the defaults."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fusedpool.tuning.files import Key, TunedTable, TunedTableError, read_table
from fusedpool.tuning.settings import Bucket, default_buckets

SHIPPED = Path(__file__).parent / "shipped"
DEFAULT = "default"

_warned: set[Path] = set()


@dataclass(frozen=True)
class Source:
    """A path where a tuned table may be, and what was found there."""

    origin: str  # "user" or "shipped"
    path: Path
    table: TunedTable | None  # if it is there, and may be used
    problem: TunedTableError | None = None
    outdated: str | None = None  # how its compiler or source differs from ours

    @property
    def status(self) -> str:
        if self.problem is None and self.outdated:
            return f"{self.outdated}, and is in use since it passes the start-up check"
        return str(self.problem or ("matches" if self.table else "does not exist"))

    @property
    def advice(self) -> str | None:
        if self.problem:
            return f"{self.problem}; it is ignored, so {self.problem.cure}"
        if self.origin == "shipped":  # Most installations have another compiler than it was made with.
            return None
        return self.outdated and f"{self.status}; run `fusedpool tune` again for the best speed"


@dataclass(frozen=True)
class Chosen:
    buckets: tuple[Bucket, ...]
    source: Source | None  # None for the defaults


def user_folder() -> Path:
    if folder := os.environ.get("FUSEDPOOL_TUNED_DIR"):
        return Path(os.path.abspath(os.path.expanduser(folder)))
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(cache, "fusedpool", "tuned")


def find_tables(key: Key) -> list[Source]:
    """The user's table and the shipped one for this device, in the order of lookup."""
    return [_open("user", user_folder() / key.file_name, key), _open("shipped", SHIPPED / key.file_name, key)]


def choose(sources: Iterable[Source], operation: str, variants: Sequence[str]) -> Chosen:
    """The buckets of one operation, made only of `variants`. The first of those is the default."""
    for source in sources:
        choices = source.table.operations.get(operation, {}) if source.table else {}
        for backend in ("auto", variants[0]) if len(variants) > 1 else variants:
            if backend in choices and all(bucket.setting.variant in variants for bucket in choices[backend]):
                return Chosen(choices[backend], source)
    return Chosen(default_buckets(variants[0], operation), None)


def name_tables(chosen: Iterable[Chosen]) -> str:
    return ", ".join(sorted({str(one.source.path) for one in chosen if one.source})) or DEFAULT


def warn_once(path: Path, cause: str) -> None:
    # A server builds several pools, and Python's own filter tells them apart by the caller's line.
    if path not in _warned:
        _warned.add(path)
        warnings.warn(f"tuned table {path} {cause}", RuntimeWarning, stacklevel=2)


def _open(origin: str, path: Path, key: Key) -> Source:
    try:
        table = read_table(path)
    except TunedTableError as problem:
        return Source(origin, path, None, problem)
    for part, was in asdict(table.key if table else key).items():
        if was != (now := getattr(key, part)):
            difference = f"is stale: it is for {part.replace('_', ' ')} {was!r:.100}, not {now!r}"
            if part in ("compiler", "source_hash"):
                return Source(origin, path, table, outdated=difference)
            return Source(origin, path, None, TunedTableError(difference))
    return Source(origin, path, table)
