"""The results of SGLang's serving benchmark and `vllm bench serve`: one object a run, with a list for each field."""

from collections.abc import Iterator

from fusedpool.replay.traces.columns import Layout, Notes, Row
from fusedpool.replay.traces.records import Record, cell_of

_LAYOUT = Layout("start_times", "input_lens", "output_lens", unit="s")
_LISTS = ("start_times", "input_lens", "output_lens", "cached_tokens", "errors")


def is_benchmark(record: Record) -> bool:
    return "input_lens" in record or {"completed", "total_input_tokens"} <= record.keys()


def benchmark_rows(runs: Iterator[Record], notes: Notes) -> Iterator[Row]:
    run = next(runs)
    for later in runs:
        run = later
        notes["the file holds several runs; reading only the last"] += 1
    if not isinstance(prompts := run.get("input_lens"), list) or "output_lens" not in run:
        raise ValueError(
            "this benchmark result has totals, but no requests with arrival times; run `vllm bench serve` with "
            "--save-detailed, or log SGLang's benchmark at the server, with --export-metrics-to-file --enable-metrics"
        )
    if "start_times" not in run:
        if not _is_one_burst(run, len(prompts)):
            raise ValueError(
                "this benchmark result has no arrival times, which SGLang's benchmark and older vLLM do not save; "
                "log the run at the server, with --export-metrics-to-file --enable-metrics"
            )
        notes["no arrival times, but the run had no limit on rate or concurrency, so all arrive at once"] += 1
    lists = dict.fromkeys(_LISTS, [0] * len(prompts)) | run
    for name in _LISTS:
        if not isinstance(lists[name], list) or len(lists[name]) != len(prompts):
            raise ValueError(f"{name} is not a list of {len(prompts):,} values, as input_lens is")
    for arrival, prompt, output, cached, error in zip(*(lists[name] for name in _LISTS), strict=True):
        if error:
            notes["left out {} that failed"] += 1
        else:
            yield Row(_LAYOUT, cell_of(arrival), cell_of(prompt), cell_of(output), cached=cell_of(cached))


def _is_one_burst(run: Record, requests: int) -> bool:
    if run.get("request_rate") not in ("inf", "Infinity") or run.get("max_concurrency") or run.get("ramp_up_strategy"):
        return False
    # Data sets with times or turns of their own ignore the rate. Then fewer requests overlap than finish.
    peak, completed = cell_of(run.get("max_concurrent_requests")), cell_of(run.get("completed", requests))
    return peak == completed
