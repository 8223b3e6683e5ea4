"""The SGLang 1.0.1 flags for the pools that a replay had."""

import math

from fusedpool.replay.config import Config, whole_pages
from fusedpool.replay.report import Report
from fusedpool.replay.scheduler import TRACK_TOKENS
from fusedpool.replay.trace import Trace

_PROMPT_MARGIN = 6  # SGLang refuses a prompt that leaves fewer tokens of the full pool free.
_EVICTION_INTERVAL = 128  # SGLang lets this many tokens fall out of a request's window before it frees them.
_SLOTS_PER_REQUEST = {"lazy": 4, "eager": 5}  # SGLang allows one running request for this many state slots.
_STRATEGIES = {"lazy": "extra_buffer_lazy", "eager": "extra_buffer"}
_RATIO_STEPS = 10_000


def sglang_flags(trace: Trace, config: Config, report: Report) -> str:
    """Flags for pools of at least the report's sizes, raised where SGLang needs more to serve the same requests."""
    # In SGLang too, an idle session keeps one of the rows that --max-running-requests allows.
    page, rows = config.page_size, max(report.peak_rows, 1)
    flags = [f"--page-size {page}", f"--max-running-requests {rows}"]
    if report.unified:
        # No size: SGLang cuts its buffer by the real model's bytes, which a replay does not know.
        flags.append("--enable-unified-memory")
    else:
        full, window = _token_pools(trace, config, report)
        flags.append(f"--max-total-tokens {full}")
        if window:
            # Just above the quotient, since SGLang rounds the product down.
            ratio = min((window * _RATIO_STEPS // full + 1) / _RATIO_STEPS, 1)
            flags.append(f"--swa-full-tokens-ratio {ratio:g}")
        if report.state_slots:
            flags.append(f"--max-mamba-cache-size {max(report.state_slots, rows * _SLOTS_PER_REQUEST[config.policy])}")
    if config.stateful:
        flags.append(f"--mamba-radix-cache-strategy {_STRATEGIES[config.policy]}")
        if TRACK_TOKENS % page:  # SGLang starts only if its checkpoints are whole pages apart.
            flags.append(f"--mamba-track-interval {math.lcm(TRACK_TOKENS, page)}")
    return " ".join(flags)


def _token_pools(trace: Trace, config: Config, report: Report) -> tuple[int, int]:
    """The full pool and the window pool, which is 0 for a model with none."""
    page = config.page_size
    # SGLang cuts an output short, with no error, at the pool less the prompt's pages, one more page and one token.
    uncut = int((whole_pages(trace.prompts, page) + trace.outputs).max()) + page + 1
    full = whole_pages(max(report.pool_tokens["full"], uncut, int(trace.prompts.max()) + _PROMPT_MARGIN), page)
    if not config.windowed:
        return full, 0
    # It refuses a window pool that is no larger than a window and a page, or larger than the full one.
    window = max(report.pool_tokens["window"], (config.window // page + 2) * page)
    full = max(full, window)
    return full, min(whole_pages(window + report.peak_rows * _EVICTION_INTERVAL, page), full)
