"""JSON objects that are a table's rows: Mooncake's, Bailian's and their like."""

from collections.abc import Iterator

from fusedpool.replay.traces.columns import Row, find_columns
from fusedpool.replay.traces.records import Record, cell_of


def json_rows(records: Iterator[Record]) -> Iterator[Row]:
    for record in records:
        if "sub_requests" in record:
            raise ValueError("sub_requests have no arrival times; give each request a line and a time of its own")
        layout, required, caps, hash_ids = find_columns(tuple(record))
        values = list(record.values())
        cap = next((cell_of(values[index]) for index in caps if values[index] is not None), "")
        cells = [cell_of(values[index]) for index in required]
        yield Row(layout, cells, cap=cap, hash_ids=None if hash_ids is None else values[hash_ids])
