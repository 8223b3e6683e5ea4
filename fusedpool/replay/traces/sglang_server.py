"""What an SGLang server writes with `--export-metrics-to-file`, and with `--log-requests` as JSON.

Both give a request's parameters and its `meta_info` once it has finished.
"""

import re
from collections.abc import Iterator

from fusedpool.replay.trace import ReplayError
from fusedpool.replay.traces.cells import parse_cell, parse_time
from fusedpool.replay.traces.columns import HIDDEN, Layout, Notes, Row
from fusedpool.replay.traces.records import Record, cell_of, decode, part

# The logger puts the time before each event, and a container's log may put more. In a text log, all after "obj=" is
# the client's own, and may look like an event.
EVENT = re.compile(
    r'(?:(?!obj=)[^{]){0,256}(?=\{"timestamp": ?"[^"]*", ?"event": ?"(?:request\.[a-z.]+", ?"(?:rid|obj)"|scheduler\.))'
)
SERVER_LINE = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^]]*\] ")

_LAYOUT = Layout("arrival", "prompt_tokens", "completion_tokens")
_DEFAULT_CAP = "128"  # SamplingParams.max_new_tokens
_HIDDEN_CAP = (
    "no max_new_tokens for {}, so taking no limit, the worst case; log at --log-requests-level 1, or pass "
    "--max-new-tokens"
)
# For a text model, a vision model and a server without a tokenizer. With data parallelism, it is a list of them.
_WARM_UP_PROMPT = re.compile(r"^(\[')?The capital city of France is('|$)|Describe the image\.|\['10', '11', '12'\]")
_ZONE_STEP = 900  # seconds; every time zone is a whole number of these from UTC


def is_metrics(record: Record) -> bool:
    return "request_parameters" in record and ("e2e_latency" in record or "finish_reason" in record)


def metrics_rows(records: Iterator[Record], notes: Notes) -> Iterator[Row]:
    requests = _Requests(notes)
    for meta in records:
        try:
            request = decode(cell_of(meta.get("request_parameters")))
        except ValueError:
            raise ValueError("request_parameters is missing, or is not the JSON text that SGLang writes") from None
        if requests.can_replay(request, meta):
            if (arrival := _unix_arrival(request, meta)) is None:
                raise ValueError(
                    "this request has no arrival time, which SGLang records for a streamed one only if it was started "
                    "with --enable-metrics"
                )
            yield requests.row(arrival, request, meta)
    requests.close()


def event_rows(lines: Iterator[str], notes: Notes) -> Iterator[Row]:
    """The finished requests among all else that a server prints."""
    requests, clock = _Requests(notes), _LocalClock()
    received = finished = 0
    for line in lines:
        if not (start := EVENT.match(line)):
            continue
        event = decode(line[start.end() :], whole=False)
        if event["event"] == "request.received":
            received += len(rids) if isinstance(rids := event.get("rid"), list) else 1
        elif event["event"] == "request.finished":
            finished += 1
            request, meta = part(event, "obj"), part(event, "out", "meta_info")
            if requests.can_replay(request, meta):
                local = _seconds(event, "timestamp") - _seconds(meta, "e2e_latency")
                yield requests.row(clock.arrival(local, _unix_arrival(request, meta)), request, meta)
    if not finished:
        raise ReplayError(
            "this server log holds no finished request as JSON; start SGLang with --log-requests "
            "--log-requests-format json"
        )
    if received > finished:
        notes["left out at least {} that the server received but did not log as finished"] = received - finished
    requests.close()


class _Requests:
    """Turns finished requests into rows, and notes what a replay of them will miss."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._ranks: set[str] = set()

    def can_replay(self, request: Record, meta: Record) -> bool:
        if cell_of(request.get("rid")).startswith("HEALTH_CHECK") or _is_warm_up(request):
            return False
        if "prompt_tokens" not in meta and part(meta, "finish_reason").get("type") == "abort":
            self._notes["left out {} aborted in the queue, for which SGLang logs no prompt length"] += 1
            return False
        if "e2e_latency" not in meta and ("beam_results" in meta or "sequence_score" in meta):
            self._notes["left out {} with beam search, for which SGLang logs no arrival time"] += 1
            return False
        return True

    def row(self, arrival: float, request: Record, meta: Record) -> Row:
        self._ranks.add(cell_of(meta.get("dp_rank")))
        output = cell_of(meta.get("completion_tokens", "0"))  # An embedding has none.
        if part(meta, "finish_reason").get("type") == "length":
            cap = output  # which is less than was asked for, if the context is too short for that
        elif "sampling_params" in request:
            # It is null for a chat request without max_tokens, which has no limit.
            cap = cell_of(part(request, "sampling_params").get("max_new_tokens", _DEFAULT_CAP))
        else:
            cap = HIDDEN
            self._notes[_HIDDEN_CAP] += 1
        prompt, cached = cell_of(meta.get("prompt_tokens")), cell_of(meta.get("cached_tokens"))
        latency = _seconds(meta, "e2e_latency") if "e2e_latency" in meta else 0.0
        return Row(_LAYOUT, repr(arrival), prompt, output, cap=cap, cached=cached, latency=latency)

    def close(self) -> None:
        if (ranks := len(self._ranks - {""})) > 1:
            self._notes[f"{ranks} data-parallel ranks served these requests, but a replay puts them all on one"] += 1


class _LocalClock:
    """Puts arrivals on one clock, across a change to or from summer time.

    An event has a local time with no zone. The events that have a Unix time too show when the local clock changes.
    """

    def __init__(self) -> None:
        self._first_offset: int | None = None
        self._change = 0

    def arrival(self, local: float, unix: float | None) -> float:
        if unix is None:
            return local - self._change
        offset = round((local - unix) / _ZONE_STEP) * _ZONE_STEP
        if self._first_offset is None:
            self._first_offset = offset
        self._change = offset - self._first_offset
        return unix + self._first_offset


def _is_warm_up(request: Record) -> bool:
    """Whether the server sent the request to itself as it started. A log without prompts does not show that."""
    if request.get("sampling_params") not in [{"temperature": "0", "max_new_tokens": cap} for cap in ("8", "1")]:
        return False
    return bool(_WARM_UP_PROMPT.search(str(request.get("text") or request.get("input_ids"))))


def _unix_arrival(request: Record, meta: Record) -> float | None:
    if "request_received_ts" in meta:
        return _seconds(meta, "request_received_ts")
    # A stream's response is stamped at its first chunk, from which the latency does not count back.
    if "response_sent_to_client_ts" in meta and not request.get("stream"):
        return _seconds(meta, "response_sent_to_client_ts") - _seconds(meta, "e2e_latency")
    return None


def _seconds(record: Record, name: str) -> float:
    return parse_cell(parse_time, name, cell_of(record.get(name)), ".")[0]
