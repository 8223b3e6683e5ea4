"""Finds the settings for a device: in the user's table, else in a shipped one, else the defaults."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fusedpool.kernels.device import Device
from fusedpool.kernels.identity import Key, file_name, key_of
from fusedpool.kernels.layout import PHASES
from fusedpool.kernels.settings import Bucket, default_buckets
from fusedpool.kernels.table import Table, TableError, read_table

SHIPPED = Path(__file__).parent / "tuned"
DEFAULT = "default"

_warned: set[Path] = set()


@dataclass(frozen=True)
class Source:
    """One place that was looked in."""

    origin: str  # "user" or "shipped"
    path: Path
    table: Table | None  # if it is there, and may be used
    problem: TableError | None = None

    @property
    def status(self) -> str:
        if self.problem is not None:
            return str(self.problem)
        return "matches" if self.table else "does not exist"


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


def sources_for(device: Device) -> list[Source]:
    """What each place holds for `device`, in the order of lookup. Warns of nothing."""
    name = file_name(device)
    return [_open("user", user_folder() / name, device), _open("shipped", SHIPPED / name, device)]


def usable_sources(device: Device) -> list[Source]:
    """The tables that may be used, after a warning for each that may not."""
    if not (_may_hold_tables(user_folder()) or _may_hold_tables(SHIPPED)):
        return []
    sources = sources_for(device)
    for source in sources:
        if source.problem is not None:
            warn_once(source.path, f"{source.problem}; it is ignored, so {source.problem.cure}")
    return [source for source in sources if source.table]


def choose(sources: Iterable[Source], operation: str, variants: Sequence[str]) -> Chosen:
    """The buckets of one operation, made only of `variants`. The first of those is the default."""
    for source in sources:
        choices = source.table.operations.get(operation, {}) if source.table else {}
        for backend in ("auto", variants[0]) if len(variants) > 1 else variants:
            if backend in choices and all(bucket.setting.variant in variants for bucket in choices[backend]):
                return Chosen(choices[backend], source)
    return Chosen(default_buckets(variants[0], PHASES[operation]), None)


def name_tables(chosen: Iterable[Chosen]) -> str:
    return ", ".join(sorted({str(one.source.path) for one in chosen if one.source})) or DEFAULT


def warn_once(path: Path, cause: str) -> None:
    # A server builds several pools, and Python's own filter tells them apart by the caller's line.
    if path not in _warned:
        _warned.add(path)
        warnings.warn(f"tuned table {path} {cause}", RuntimeWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """The line of a compiler's message that names the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "fatal" in line] or [line for line in lines if "error" in line]
    return (causes or lines or [type(error).__name__])[0][:200]


def _may_hold_tables(folder: Path) -> bool:
    try:
        return any(name.endswith(".json") for name in os.listdir(folder))
    except FileNotFoundError:
        return False
    except OSError:
        return True  # Reading the table will say what is wrong.


def _open(origin: str, path: Path, device: Device) -> Source:
    try:
        table = read_table(path)
        if table is not None:
            _check_key(table.key, key_of(device))
    except TableError as problem:
        return Source(origin, path, None, problem)
    return Source(origin, path, table)


def _check_key(found: Key, wanted: Key) -> None:
    for (part, was), now in zip(asdict(found).items(), asdict(wanted).values(), strict=True):
        if was != now:
            raise TableError(f"is stale: it is for {part.replace('_', ' ')} {was!r:.100}, not {now!r}")
