"""The fields of a model's JSON files, each checked as it is read."""

import json
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fusedpool.replay.trace import ReplayError

MAX_FILE_BYTES = 64 << 20
MAX_COUNT = 1 << 31

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Fields:
    """A field that is null counts as absent, as it does in transformers."""

    path: Path
    values: dict[str, Any]
    spellings: dict[str, str] = field(default_factory=dict)  # for `count`: this file's name for each usual name

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT) -> int:
        """The first of `names` that is there."""
        names = tuple(self.spellings.get(name, name) for name in names)
        name = next((name for name in names if name in self), None)
        if name is None:
            if default is None:
                raise self.error(f"{' or '.join(names)} is missing")
            return default
        value = self.values[name]
        if type(value) is not int or not least <= value <= most:
            raise self.error(f"{name} must be a whole number from {least} to {most:,}, not {reprlib.repr(value)}")
        return value

    def get(self, name: str, default: _Value) -> _Value:
        """A field of the same type as `default`."""
        if name not in self:
            return default
        value: _Value = self.values[name]
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise self.error(f"{name} must be a {type(default).__name__}, not {reprlib.repr(value)}")
        return value

    def names(self, name: str) -> list[str]:
        values: list[Any] = self.get(name, [])
        if not all(isinstance(value, str) for value in values):
            raise self.error(f"{name} must be a list of names, not {reprlib.repr(values)}")
        return values

    def numbers(self, name: str, length: int = 0) -> list[int]:
        """A list of whole numbers. With `length`, it has one for each layer, and any beyond those are left out."""
        if name not in self:
            raise self.error(f"{name} is missing")
        values: list[Any] = self.get(name, [])
        if not all(type(value) is int for value in values):
            raise self.error(f"{name} must be a list of whole numbers, not {reprlib.repr(values)}")
        if len(values) < length:
            raise self.error(f"{name} lists {len(values)} layers of {length}")
        return values[: length or None]

    def section(self, name: str) -> "Fields":
        """Empty if it is absent."""
        return Fields(self.path, self.get(name, {}))

    def over(self, defaults: dict[str, Any]) -> "Fields":
        return Fields(self.path, defaults | {name: value for name, value in self.values.items() if value is not None})

    def error(self, cause: str) -> ReplayError:
        return ReplayError(f"{self.path}: {cause}")


def read_fields(path: Path) -> Fields:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ReplayError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ReplayError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; give the model's config.json")
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ReplayError(f"{path} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ReplayError(f"{path} is not a JSON object, as a model's config.json is")
    return Fields(path, values)
