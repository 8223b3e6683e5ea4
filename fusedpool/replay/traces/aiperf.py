"""AIPerf's `profile_export.jsonl`: one object a request."""

from collections.abc import Iterator

from fusedpool.replay.traces.columns import Layout, Notes, Row
from fusedpool.replay.traces.records import Record, cell_of, part

OTHER_EXPORT = (
    "of AIPerf's files, only profile_export.jsonl has each request's arrival time and lengths; "
    "it is written at --export-level records"
)

_LAYOUT = Layout("request_start_ns", "input_sequence_length", "output_sequence_length", unit="ns")
_CACHED = "usage_prompt_cache_read_tokens"


def is_aiperf(record: Record) -> bool:
    return "request_start_ns" in part(record, "metadata") or not {"aiperf_version", "input_config"}.isdisjoint(record)


def aiperf_rows(records: Iterator[Record], notes: Notes) -> Iterator[Row]:
    for record in records:
        metadata = part(record, "metadata")
        if "metrics" not in record or not metadata:
            raise ValueError(OTHER_EXPORT)
        if record.get("error"):
            notes["left out {} that failed or were cancelled"] += 1
        elif metadata.get("benchmark_phase") == "warmup":
            notes["left out {} of the warm-up"] += 1
        else:
            # The server's own counts include the chat template.
            prompt = _metric(record, "usage_prompt_tokens") or _metric(record, "input_sequence_length")
            output = _metric(record, "usage_completion_tokens") or _metric(record, "output_sequence_length")
            arrival, cached = cell_of(metadata.get("request_start_ns")), _metric(record, _CACHED)
            yield Row(_LAYOUT, arrival, prompt, output, cap=_cap(record), cached=cached)


def _metric(record: Record, name: str) -> str:
    return cell_of(part(record, "metrics", name).get("value"))


def _cap(record: Record) -> str | None:
    """The request's max_tokens. AIPerf exports only the percentage by which the output missed it."""
    try:
        missed = float(_metric(record, "osl_mismatch_diff_pct"))
        return str(round(float(_metric(record, "output_sequence_length")) / (1 + missed / 100)))
    except (ValueError, ArithmeticError):
        return None
