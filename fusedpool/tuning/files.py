"""The tuned table's file format. Every release must go on opening version 1. Unknown names are ignored."""

import json
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from fusedpool.kernels.ops import OPERATIONS
from fusedpool.tuning.settings import ANY_WORK, Bucket, Setting, may_spread

FORMAT = 1
MAX_BYTES = 1 << 20
MAX_BUCKETS = 64
_WIDTHS = (64, 128, 256, 512, 1024)
_GPU_FIELDS = {"block": _WIDTHS, "threads": _WIDTHS, "spread": (False, True)}
# What each variant's settings consist of, and the values that each part may have.
_FIELDS: Mapping[str, Mapping[str, Sequence[int]]] = {
    "cpu": {},
    "triton": {**_GPU_FIELDS, "waves_per_eu": range(9)},
    "cuda": _GPU_FIELDS,
    "hip": _GPU_FIELDS,
}
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}

Choices = Mapping[str, tuple[Bucket, ...]]  # of one operation, by back end; `auto` may mix variants
T = TypeVar("T")


class TunedTableError(ValueError):
    """Why a table cannot be used, as words that follow its name."""

    cure = "run `fusedpool tune`"


class NewerTable(TunedTableError):
    """A later release wrote it."""

    cure = "upgrade fusedpool"


class UnreadableTable(TunedTableError):
    """The system refuses the file, or a folder on the way to it."""

    cure = "set FUSEDPOOL_TUNED_DIR to a folder that you can read"


@dataclass(frozen=True)
class Key:
    """What a table was made for."""

    device: str
    architecture: str
    multiprocessors: int  # on the host, logical CPUs
    compiler: str
    source_hash: str

    @property
    def file_name(self) -> str:
        """One file for each kind of device, whatever the compiler and the source."""
        hardware = f"{self.device} {self.architecture} {self.multiprocessors}"
        return re.sub(r"[^a-z0-9_]+", "-", hardware.lower()).strip("-") + ".json"


@dataclass(frozen=True)
class TunedTable:
    key: Key
    operations: Mapping[str, Choices]

    def settings_of(self, operation: str, variants: Sequence[str]) -> list[Setting]:
        """The operation's distinct settings of these `variants`, less those that use a default kernel."""
        settings = dict.fromkeys(b.setting for buckets in self.operations[operation].values() for b in buckets)
        return [each for each in settings if each.variant in variants and each.build != Setting(each.variant)]


def read_table(path: Path) -> TunedTable | None:
    """None if there is no such file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise TunedTableError("is not a regular file")
        with path.open("rb") as file:
            return parse_table(file.read(MAX_BYTES + 1))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnreadableTable(f"cannot be read: {error.strerror}") from None


def parse_table(text: bytes) -> TunedTable:
    if len(text) > MAX_BYTES:
        raise _corrupt(f"it is over {MAX_BYTES:,} bytes")
    try:
        loaded = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _corrupt(f"it is not JSON ({error})" if text.strip() else "it is empty") from None
    document = _typed("the whole", loaded, dict)
    version = _typed("format", document.get("format"), int)
    if version > FORMAT:
        raise NewerTable(f"has format {version}, and this release reads up to {FORMAT}")
    if version < 1:
        raise _corrupt(f"there is no format {version}")
    given = _typed("key", document.get("key"), dict)
    parts: list[Any] = [
        _typed(f"key.{part.name}", given.get(part.name), int if part.type is int else str) for part in fields(Key)
    ]
    operations = _typed("operations", document.get("operations"), dict)
    return TunedTable(
        Key(*parts), {name: _choices(name, entry) for name, entry in operations.items() if name in OPERATIONS}
    )


def format_table(table: TunedTable) -> bytes:
    operations = {
        operation: {backend: [describe_bucket(bucket) for bucket in buckets] for backend, buckets in choices.items()}
        for operation, choices in sorted(table.operations.items())
    }
    document = {"format": FORMAT, "key": asdict(table.key), "operations": operations}
    return (json.dumps(document, indent=1, allow_nan=False) + "\n").encode()


def describe_setting(setting: Setting) -> dict[str, Any]:
    return {name: getattr(setting, name) for name in ("variant", *_FIELDS[setting.variant])}


def describe_bucket(bucket: Bucket) -> dict[str, Any]:
    max_work = None if bucket.max_work == ANY_WORK else bucket.max_work
    return {"max_work": max_work, **describe_setting(bucket.setting), "speedup": bucket.speedup}


def _choices(operation: str, entry: object) -> Choices:
    choices = {}
    for backend, listed in _typed(operation, entry, dict).items():
        if backend != "auto" and backend not in _FIELDS:
            continue
        where = f"{operation}.{backend}"
        if not 1 <= len(_typed(where, listed, list)) <= MAX_BUCKETS:
            raise _corrupt(f"{where} must have 1 to {MAX_BUCKETS} buckets")
        buckets = tuple(_bucket(f"{where}[{index}]", item) for index, item in enumerate(listed))
        bounds = [bucket.max_work for bucket in buckets]
        if bounds != sorted(set(bounds)) or bounds[-1] != ANY_WORK:
            raise _corrupt(f"the max_work of {where} must rise, and end in null")
        if backend != "auto" and any(bucket.setting.variant != backend for bucket in buckets):
            raise _corrupt(f"{where} holds a setting of another variant")
        if not may_spread(operation) and any(bucket.setting.spread for bucket in buckets):
            raise _corrupt(f"{where} spreads, which {operation} cannot")
        choices[backend] = buckets
    return choices


def _bucket(where: str, item: object) -> Bucket:
    given = _typed(where, item, dict)
    variant = _typed(f"{where}.variant", given.get("variant"), str)
    if variant not in _FIELDS:
        raise _corrupt(f"{where}.variant must be one of {', '.join(_FIELDS)}")
    values = {name: given.get(name, getattr(Setting, name)) for name in _FIELDS[variant]}
    for name, allowed in _FIELDS[variant].items():
        if type(values[name]) is not type(allowed[0]) or values[name] not in allowed:
            raise _corrupt(f"{where}.{name} must be one of {json.dumps(list(allowed))[1:-1]}")
    max_work, speedup = given.get("max_work"), given.get("speedup")
    if max_work is not None and not 0 < _typed(f"{where}.max_work", max_work, int) < ANY_WORK:
        raise _corrupt(f"{where}.max_work is out of range")
    if speedup is not None and (type(speedup) not in (int, float) or not 0 < speedup < 1e9):
        raise _corrupt(f"{where}.speedup must be a positive number")
    return Bucket(max_work or ANY_WORK, Setting(variant, **values), speedup)


def _typed(where: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise _corrupt(f"{where} must be {_TYPE_NAMES[kind]}")
    return value


def _corrupt(cause: str) -> TunedTableError:
    return TunedTableError(f"is corrupt: {cause}")
