"""JSON objects that are a table's rows: Mooncake's, Bailian's and their like."""

from collections.abc import Iterator

from fusedpool.replay.traces.columns import Row, find_columns
from fusedpool.replay.traces.records import Record, cell_of


def json_rows(records: Iterator[Record]) -> Iterator[Row]:
    for record in records:
        if "sub_requests" in record:
            raise ValueError("sub_requests have no arrival times; give each request a line and a time of its own")
        columns, values = find_columns(tuple(record)), list(record.values())
        hash_ids = None if columns.hash_ids is None else values[columns.hash_ids]
        yield columns.row(["" if value is hash_ids else cell_of(value) for value in values], ".", hash_ids)
