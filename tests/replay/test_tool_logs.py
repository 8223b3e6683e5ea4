"""The logs of servers and load generators.

SGLang 1.0.1 wrote the files in logs/, on a CPU, for the requests in `SERVED`; the benchmark's server_info is cut out.
The results of vLLM and AIPerf are made up, in the shape that the source of vLLM 0.35 and AIPerf 0.13 gives them.
"""

import gzip
import json
import warnings
from datetime import datetime, timezone
from pathlib import Path
from random import Random

import pytest

from fusedpool.replay.trace import NO_LIMIT, ReplayError
from fusedpool.replay.traces.reader import read_trace

METRICS, PLAIN_METRICS, EVENTS, BENCHMARK = (
    (Path(__file__).parent / "logs" / f"sglang-{name}.txt").read_text()
    for name in ("metrics", "metrics-plain", "requests-level-0", "benchmark")
)
# Prompt, output and cap. There were also the warm-up, a health check, a prompt that was too long and a queued abort.
SERVED = [
    (37, 20, 20),
    (47, 30, 30),  # streamed
    *[(10, 4, 4), (11, 5, 5)],  # one batch
    *[(12, 0, 0), (12, 6, 6), (12, 6, 6)],  # n=2, for which SGLang first caches the prompt
    (3, 128, 128),  # no max_new_tokens
    (7, 4, NO_LIMIT),  # a chat with no max_tokens
    (2, 7, 7),  # a streamed completion
    (20, 8, 400),  # aborted as it ran
]
VLLM = {
    "request_rate": 2.0,
    "completed": 2,
    "total_input_tokens": 1000,
    "input_lens": [96, 904, 50],
    "output_lens": [20, 15, 0],
    "start_times": [8123.75, 8120.25, 8125.0],
    "errors": ["", "", "Bad Request"],
}


@pytest.fixture
def read(tmp_path):
    """Gives each request's arrival, prompt, output and cap, and all the warnings."""

    def read(*contents):
        if contents:
            lines = [text if isinstance(text, str) else json.dumps(text) + "\n" for text in contents]
            (tmp_path / "log").write_text("".join(lines), encoding="utf-8")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trace = read_trace(str(tmp_path / "log" if contents else tmp_path))
        caps = [0] * len(trace) if trace.caps is None else trace.caps.tolist()
        requests = zip(trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist(), caps, strict=True)
        return list(requests), "\n".join(str(warning.message) for warning in caught)

    return read


def metric(request, **meta):
    meta = {"prompt_tokens": 9, "completion_tokens": 3, "e2e_latency": 2, **meta}
    return {"request_parameters": json.dumps(request), **meta}


def finished(arrival, *, zone_hours=0, stream=False, **meta):
    """A request that took 2 s, on a server that is `zone_hours` ahead of UTC."""
    end = 1_770_000_000 + arrival + 2
    local = datetime.fromtimestamp(end + zone_hours * 3600, timezone.utc).replace(tzinfo=None)
    meta = {"prompt_tokens": 9, "completion_tokens": 3, "e2e_latency": 2, **meta}
    meta["response_sent_to_client_ts"] = end - stream
    request = {"stream": stream, "sampling_params": {"max_new_tokens": 50}}
    return {"timestamp": local.isoformat(), "event": "request.finished", "obj": request, "out": {"meta_info": meta}}


def aiperf(second, phase="profiling", error=None, **metrics):
    metadata = {"request_start_ns": int((1_770_000_000 + second) * 1e9), "benchmark_phase": phase}
    return {
        "metadata": metadata,
        "metrics": {name: {"value": value} for name, value in metrics.items()},
        "error": error,
    }


def test_exported_metrics_give_what_the_server_served(read):
    requests, warned = read(METRICS)
    assert [request[1:] for request in requests] == SERVED
    assert requests[-1][0] == 7.051893
    assert "left out 1 request aborted in the queue" in warned


@pytest.mark.parametrize(
    ("prompt", "sampling", "is_warm_up"),
    [
        ({"text": "The capital city of France is"}, {}, True),
        ({"text": ["The capital city of France is"] * 2}, {}, True),
        ({"text": "<|user|><image>Describe the image.<|assistant|>"}, {}, True),
        ({"input_ids": [10, 11, 12]}, {}, True),
        ({"text": "The capital city of France is"}, {"max_new_tokens": 9}, False),
        ({"text": "The capital city of France is"}, {"top_p": 1}, False),
        ({"text": "The capital city of Peru is"}, {}, False),
        ({}, {}, False),
    ],
)
def test_the_servers_warm_up_is_told_by_its_prompt_and_its_sampling_together(read, prompt, sampling, is_warm_up):
    event = finished(0) | {"obj": prompt | {"sampling_params": {"temperature": 0, "max_new_tokens": 8} | sampling}}
    assert len(read(event, finished(60))[0]) == 2 - is_warm_up


def test_without_enable_metrics_an_arrival_is_the_response_less_the_latency(read):
    unstreamed = [line for line in METRICS.splitlines(True) if '\\"stream\\": false' in line]
    without = [line.replace("request_received_ts", "other") for line in unstreamed]
    expected = [request[0] for request in read(*unstreamed)[0]]
    assert [request[0] for request in read(*without)[0]] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("stamp", ["", ', "response_sent_to_client_ts": 1798277557.9'])
def test_without_enable_metrics_a_streamed_request_is_refused(read, stamp):
    with pytest.raises(ReplayError, match=r"line 3: this request has no arrival time, .* --enable-metrics"):
        read(PLAIN_METRICS.rstrip().removesuffix("}") + stamp + "}")


def test_a_request_that_names_no_cap_has_the_default_of_sglang(read):
    assert read(metric({"sampling_params": {}}, request_received_ts=1.7e9))[0] == [(0, 9, 3, 128)]


def test_an_embedding_has_no_output(read):
    record = metric({"sampling_params": {"max_new_tokens": 0}}, request_received_ts=1.7e9)
    del record["completion_tokens"]
    assert read(record)[0] == [(0, 9, 0, 0)]


def test_logged_requests_give_the_times_at_which_the_server_received_them(read):
    requests, warned = read(EVENTS)
    warm_up = 6  # which cannot be told at this level, since its text is not logged
    assert sorted(request[1] for request in requests) == sorted([warm_up, *(prompt for prompt, _, _ in SERVED)])
    events = [json.loads(line.partition("] ")[2]) for line in EVENTS.splitlines()]
    received = {
        str(event["rid"]): datetime.fromisoformat(event["timestamp"])
        for event in events
        if event["event"] == "request.received"
    }
    start = min(received.values())
    expected = {
        event["out"]["meta_info"].get("prompt_tokens"): (received[event["rid"]] - start).total_seconds()
        for event in events
        if event["event"] == "request.finished" and event["rid"] in received
    }
    found = {prompt: arrival for arrival, prompt, _, _ in requests if prompt in expected}
    assert len(found) == 7 and found == pytest.approx({prompt: expected[prompt] for prompt in found}, abs=0.02)
    assert "no max_new_tokens for 2 requests, so taking no limit, the worst case; log at" in warned


@pytest.mark.parametrize("prefix", ["", "sglang-1  | ", "2026-12-26T09:32:23.1Z stdout F "])
def test_events_are_found_among_all_else_that_a_server_prints(read, prefix):
    start = ["[2026-12-26 09:32:23 TP0] Load weight begin.\n", *["Capturing batches: 4%\r"] * 300, "{'a': 1}\n"]
    later = [line.replace("\n", 'INFO: "POST /generate" 200 OK\n{ oops\n') for line in EVENTS.splitlines(True)]
    assert read(*(prefix + line for line in start + later)) == read(EVENTS)


def test_a_text_log_is_refused_even_if_a_prompt_looks_like_an_event(read):
    line = f"[2026-12-26 09:32:57] Finish: obj=GenerateReqInput(text='{json.dumps(finished(0))}')\n"
    with pytest.raises(ReplayError, match="--log-requests-format json"):
        read(line)


def test_a_change_of_the_local_clock_moves_no_arrival(read):
    events = [
        finished(0, zone_hours=2, stream=True),
        finished(10, zone_hours=2),
        finished(20, zone_hours=1),
        finished(30, zone_hours=1, stream=True),
    ]
    assert read(*events) == ([(arrival, 9, 3, 50) for arrival in (0, 10, 20, 30)], "")


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("kind", ["metrics", "events"])
def test_a_beam_search_is_left_out_with_a_warning_and_the_rest_is_read(read, kind, place):
    records = [finished(arrival, finish_reason={"type": "stop"}) for arrival in (0, 10, 30)]
    beams = records[place]["out"]["meta_info"]
    beams.update(sequence_score=-1.5, beam_results=[{"output_ids": [5, 6]}, {"output_ids": [7]}])
    del beams["e2e_latency"]
    if kind == "metrics":
        records = [{"request_parameters": json.dumps(event["obj"]), **event["out"]["meta_info"]} for event in records]
    requests, warned = read(*records)
    assert requests == [(0, 9, 3, 50), ([20, 30][place], 9, 3, 50)]
    assert "left out 1 request with beam search" in warned


@pytest.mark.filterwarnings("ignore:.*cached_tokens")
@pytest.mark.parametrize(
    "records",
    [
        [finished(0), finished(10, cached_tokens=8)],
        [
            metric({}, request_received_ts=1.7e9 + hit, cached_tokens=hit, finish_reason={"type": "length"})
            for hit in (0, 8)
        ],
        [
            aiperf(hit, usage_prompt_tokens=9, output_sequence_length=3, usage_prompt_cache_read_tokens=hit)
            for hit in (0, 8)
        ],
        [VLLM | {"cached_tokens": [8, 0, 0], "errors": ["", "", ""]}],
    ],
    ids=["events", "metrics", "aiperf", "benchmark"],
)
def test_each_tools_cached_tokens_become_a_shared_prefix(tmp_path, records):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
    first, second = (set(keys.tolist()) for keys in read_trace(str(tmp_path / "log")).prefixes[:2])
    assert len(first & second) == 8


def test_requests_that_never_finished_are_counted(read):
    received = {"timestamp": "2026-02-02T02:40:00", "event": "request.received", "rid": ["a", "b", "c"]}
    assert "left out at least 2 requests that the server received" in read(received, finished(0))[1]


def test_a_log_of_several_data_parallel_ranks_is_warned_of(read):
    assert "2 data-parallel ranks" in read(finished(0, dp_rank=0), finished(1, dp_rank=1))[1]
    assert read(finished(0, dp_rank=0), finished(1, dp_rank=None))[1] == ""


@pytest.mark.parametrize("field", [{"event": "request.finished"}, {"request_parameters": {}}, {"input_lens": [9]}])
def test_a_plain_trace_that_shares_a_name_with_a_tool_stays_a_plain_trace(read, field):
    assert read({"timestamp": "2026-01-01", **field, "input_tokens": 9, "output_tokens": 3}) == ([(0, 9, 3, 0)], "")


def test_a_folder_of_hourly_files_reads_as_one_log(read, tmp_path):
    with pytest.raises(ReplayError, match=r"no \*\.log files"):
        read()
    lines = METRICS.splitlines(True)
    (tmp_path / "metrics-09.log.gz").write_bytes(gzip.compress("".join(lines[:5]).encode()))
    (tmp_path / "metrics-10.log").write_text("".join(lines[5:]))
    assert read()[0] == read(METRICS)[0]
    (tmp_path / "metrics-11.log").write_text(lines[0] + lines[1][:50])
    with pytest.raises(ReplayError, match=r"metrics-11\.log, line 2: expected one JSON object"):
        read()


def test_a_benchmark_that_sent_all_at_once_is_a_burst(read):
    requests, warned = read(BENCHMARK)
    assert requests == [(0, 12, 3, 0), (0, 14, 5, 0), (0, 15, 2, 0), (0, 20, 5, 0)]
    assert "all arrive at once" in warned


@pytest.mark.parametrize("change", [{"request_rate": 5.0}, {"max_concurrency": 2}, {"max_concurrent_requests": 2}])
def test_any_other_benchmark_without_arrival_times_is_refused(read, change):
    with pytest.raises(ReplayError, match=r"has no arrival times, .* --export-metrics-to-file"):
        read(json.loads(BENCHMARK) | change)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_detailed_vllm_result_gives_the_requests_that_succeeded(read, indent):
    requests, warned = read(json.dumps(VLLM, indent=indent))
    assert requests == [(0, 904, 15, 0), (3.5, 96, 20, 0)]
    assert "left out 1 request that failed" in warned


def test_of_appended_runs_the_last_is_read(read):
    requests, warned = read(VLLM | {"input_lens": [1, 1, 1]}, VLLM)
    assert requests == read(VLLM)[0] and "only the last" in warned


def test_aiperf_records_give_the_profiled_requests_as_the_server_counted_them(read):
    requests, warned = read(
        aiperf(0, "warmup", input_sequence_length=5, output_sequence_length=5),
        aiperf(4.5, input_sequence_length=96, output_sequence_length=14, osl_mismatch_diff_pct=(14 - 380) / 3.8),
        aiperf(1, input_sequence_length=890, usage_prompt_tokens=904, output_sequence_length=15),
        aiperf(2, error={"code": 499}, error_isl=550),
    )
    assert requests == [(0, 904, 15, NO_LIMIT), (3.5, 96, 14, 380)]
    assert "1 request of the warm-up" in warned and "1 request that failed" in warned


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"completed": 2, "total_input_tokens": 1000}, "has totals, but no requests .* --save-detailed"),
        (metric({}) | {"request_parameters": "{"}, "line 1: request_parameters is missing, or is not"),
        (VLLM | {"start_times": [1.0]}, "start_times is not a list of 3 values"),
        (VLLM | {"errors": ["x"] * 3}, "holds no requests; left out 3 requests that failed"),
        (json.dumps({"aiperf_version": "0.13.0", "request_count": {"avg": 3}}, indent=2), "only profile_export.jsonl"),
        ("Metric,avg,min,max\nRequest Latency (ms),3,2,4\n", "only profile_export.jsonl"),
        ({"metadata": aiperf(0)["metadata"], "responses": []}, "only profile_export.jsonl"),
    ],
)
def test_a_result_that_cannot_be_replayed_is_refused_with_the_way_out(read, content, message):
    with pytest.raises(ReplayError, match=message):
        read(content)


def test_a_field_of_any_other_type_gives_a_trace_or_a_one_line_error(read):
    def spoil(value):
        if not value or not isinstance(value, dict | list) or random.random() < 0.1:
            return random.choice([None, True, -1, 1e30, 0, "x", "{}", [], [[]], {}, {"a": 1}, float("nan")])
        copy = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = spoil(value[key])
        return copy

    random, outcomes = Random(0), set()
    lengths = {"input_sequence_length": 9, "output_sequence_length": 3, "osl_mismatch_diff_pct": -50}
    for record in [VLLM, finished(0), metric({}, request_received_ts=1.7e9), aiperf(0, **lengths)] * 150:
        try:
            requests, _ = read(*random.sample([record, spoil(record)], 2))
            assert min(min(request[:3]) for request in requests) == 0
            outcomes.add("read")
        except ReplayError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
