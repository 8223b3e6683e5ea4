"""One JSON object a line."""

import json
from collections.abc import Iterator
from functools import lru_cache

from fusedpool.replay.traces.columns import Row, find_columns, key_of


def json_rows(lines: Iterator[str]) -> Iterator[Row]:
    for line in lines:
        line = line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        try:
            record = json.loads(line.rstrip(","), parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"expected one JSON object a line ({getattr(error, 'msg', 'nested too deeply')})"
            ) from None
        if not isinstance(record, dict):
            raise ValueError("expected one JSON object a line")
        keys = tuple(record)
        names = [keys[index] for index in find_columns(keys)]
        cells = ["" if record[name] is None else str(record[name]).strip() for name in names]
        yield Row(names, cells, ".", record.get(_hash_column(keys)))


@lru_cache(maxsize=16)
def _hash_column(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if key_of(name) == "hashids"), None)
