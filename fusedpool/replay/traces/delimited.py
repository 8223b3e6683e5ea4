"""CSV, with any of the usual separators."""

import csv
import re
from collections.abc import Iterator

from fusedpool.replay.traces.columns import Row, find_columns


def csv_rows(lines: Iterator[str], header: list[str], delimiter: str) -> Iterator[Row]:
    layout, required, caps, hash_ids = find_columns(tuple(header))
    decimal = "." if delimiter == "," else None
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if len(cells) <= max(required) or any(cells[len(header) :]):
            raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
        cells += [""] * (len(header) - len(cells))
        cap = next((cells[index] for index in caps if cells[index]), "")
        ids = None if hash_ids is None else re.findall(r"[^][\s,;|'\"]+", cells[hash_ids])
        yield Row(layout, [cells[index] for index in required], decimal, cap, ids)
