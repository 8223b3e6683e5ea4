"""CSV, with any of the usual separators."""

import csv
from collections.abc import Iterator

from fusedpool.replay.traces.columns import Row, find_columns


def csv_rows(lines: Iterator[str], header: list[str], delimiter: str) -> Iterator[Row]:
    indices = find_columns(tuple(header))
    names = [header[index] for index in indices]
    decimal = "." if delimiter == "," else None
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if len(cells) <= max(indices) or any(cells[len(header) :]):
            raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
        yield Row(names, [cells[index] for index in indices], decimal)
