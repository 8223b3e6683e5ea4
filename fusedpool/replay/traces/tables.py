"""Tables, with a row for each request: CSV with any of the usual separators, or JSON lines such as Mooncake's."""

import csv
import re
from collections.abc import Iterator

from fusedpool.replay.traces.columns import Notes, Row, find_columns
from fusedpool.replay.traces.records import Record, cell_of

_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|average|mean):?", re.IGNORECASE)


def csv_rows(lines: Iterator[str], header: list[str], delimiter: str, notes: Notes) -> Iterator[Row]:
    columns = find_columns(tuple(header))
    last_required = max(columns.arrival or 0, columns.prompt, columns.output)
    decimal = "." if delimiter == "," else None
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header or (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            continue
        if _SUMMARY.fullmatch(label := next(filter(None, cells))):
            notes[f"left out the row that starts with {label!r}, as a spreadsheet's summary"] += 1
            continue
        if len(cells) <= last_required or any(cells[len(header) :]):
            raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
        cells += [""] * (len(header) - len(cells))
        hash_ids = None if columns.hash_ids is None else re.findall(r"[^][\s,;|'\"]+", cells[columns.hash_ids])
        yield columns.row(cells, decimal, hash_ids)


def json_rows(records: Iterator[Record]) -> Iterator[Row]:
    for record in records:
        if "sub_requests" in record:
            raise ValueError("sub_requests have no arrival times; give each request a line and a time of its own")
        columns, values = find_columns(tuple(record)), list(record.values())
        hash_ids = None if columns.hash_ids is None else values[columns.hash_ids]
        yield columns.row(["" if value is hash_ids else cell_of(value) for value in values], ".", hash_ids)
