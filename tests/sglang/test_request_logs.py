"""The request logs of a real server, read as `fusedpool replay` reads them."""

import time
from contextlib import suppress

import pytest

from fusedpool.replay.traces.reader import read_trace
from tests.sglang.forked import run_forked
from tests.sglang.test_server import ask, flags, free_port, wait_until

pytestmark = pytest.mark.sglang

# Prompt tokens, max_new_tokens and whether it is streamed. Each stops at its first token, but for the last.
REQUESTS = [(37, 380, False), (20, 50, True), (9, 6, True)]


def serve_and_log(folder, enable_metrics):
    """Call in a forked process. Returns when each request was sent and when it had been answered."""
    import multiprocessing

    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    port = free_port()
    arguments = [
        *flags("dense", port, skip_server_warmup=True, log_requests=True, log_requests_format="json"),
        *["--log-requests-target", "stdout", str(folder / "requests")],
        *["--export-metrics-to-file", "--export-metrics-to-file-dir", str(folder / "metrics")],
        *["--enable-metrics"] * enable_metrics,
    ]
    multiprocessing.Process(target=run_server, args=(prepare_server_args(arguments),)).start()

    def is_healthy():
        with suppress(OSError):
            return ask(port, "health_generate") == ""

    wait_until(is_healthy)
    spans = []
    for prompt, cap, stream in REQUESTS:
        stop = {"ignore_eos": True} if cap == 6 else {"stop_token_ids": list(range(512))}
        body = {"input_ids": [5] * prompt, "sampling_params": {"max_new_tokens": cap, **stop}, "stream": stream}
        sent = time.time()
        ask(port, "generate", body)
        spans.append((sent, time.time()))
    ask(port, "generate", {"input_ids": [6] * 8, "sampling_params": {"max_new_tokens": 3, "beam_width": 2}})
    # The exporter writes after the response has gone.
    wait_until(lambda: sum(file.read_text().count("\n") for file in (folder / "metrics").iterdir()) > len(REQUESTS))
    return spans


@pytest.mark.parametrize("enable_metrics", [True, False])
def test_a_servers_logs_give_the_requests_that_it_was_sent(tmp_path, enable_metrics):
    spans, printed = run_forked(serve_and_log, tmp_path, enable_metrics)
    (tmp_path / "printed").write_text(printed)
    for log in ["requests", "printed", *["metrics"] * enable_metrics]:
        with pytest.warns(UserWarning) as caught:
            trace = read_trace(str(tmp_path / log))
        assert "left out 1 request with beam search" in str(caught[0].message)
        assert len(set(trace.prefixes[0].tolist()) & set(trace.prefixes[1].tolist())) == 19  # all but the last token
        assert (trace.prompts.tolist(), trace.outputs.tolist()) == ([37, 20, 9], [1, 1, 6])
        assert trace.caps.tolist() == [380, 50, 6]
        for arrival, (sent, answered) in zip(trace.arrivals, spans, strict=True):
            assert sent - spans[0][1] <= arrival <= answered - spans[0][0]
    if not enable_metrics:
        with pytest.raises(ValueError, match=r"line 2: .* --enable-metrics"):
            read_trace(str(tmp_path / "metrics"))
