"""The SGLang 1.0.1 flags for the pools that a replay had."""

import math

from fusedpool.admission.counts import whole_pages
from fusedpool.replay.config import TRACK_TOKENS, Config, least_sizes, least_window
from fusedpool.replay.report import Report
from fusedpool.replay.trace import Trace

_STRATEGIES = {"lazy": "extra_buffer_lazy", "eager": "extra_buffer"}


def sglang_flags(trace: Trace, config: Config, report: Report, *, attn_dp: int = 1, with_drafts: bool = True) -> str:
    """Flags for just the report's sizes and limits. A pool under `least_sizes`, which no fit gives, is raised to it.

    The report is of one of `attn_dp` schedulers. SGLang divides some limits among them, and gives each its own pools.
    """
    page = config.page_size
    had = {**report.pool_tokens, "state": report.state_slots or 0}
    sizes = {name: max(had[name], least) for name, least in least_sizes(trace, config).items()}
    flags = {
        "page-size": page,
        "context-length": config.context_tokens,  # Without it, SGLang keeps the model's.
        "chunked-prefill-size": config.prefill_tokens * attn_dp,
        "max-running-requests": report.max_running * attn_dp,
    }
    if config.draft_tokens and with_drafts:  # One chain of guesses. SGLang counts the token before them too.
        flags["speculative-num-steps"] = config.draft_tokens
        flags["speculative-eagle-topk"] = 1
        flags["speculative-num-draft-tokens"] = config.draft_tokens + 1
    words = [f"--{name} {value}" for name, value in flags.items() if value]
    if config.unified:
        # SGLang adds up a share for each kind, and then lets any kind use the whole. These are one request's.
        window = least_window(trace, config) if config.windowed else 0
        full = sizes["unified"] - window - whole_pages(config.stock_slots_per_row * config.slot_tokens, page)
        states = (config.stock_slots_per_row + 0.5) * config.slot_tokens  # It rounds down to whole slots.
        words += ["--enable-unified-memory", f"--mamba-full-memory-ratio {states / (full + window):.4g}"]
    else:
        window = sizes.get("window", 0)
        full = max(sizes["full"], window)
    words.append(f"--max-total-tokens {full}")
    if window:
        words.append(f"--swa-full-tokens-ratio {_ratio(window, full, page)}")
    if "state" in sizes:
        words.append(f"--max-mamba-cache-size {sizes['state'] * attn_dp}")
    if config.writes_checkpoints:
        words.append(f"--mamba-radix-cache-strategy {_STRATEGIES[config.policy]}")
        if TRACK_TOKENS % page:  # SGLang starts only if its checkpoints are whole pages apart.
            words.append(f"--mamba-track-interval {math.lcm(TRACK_TOKENS, page)}")
    if config.disables_radix_cache:
        words.append("--disable-radix-cache")
    return " ".join(words)


def _ratio(window: int, full: int, page: int) -> str:
    """The shortest ratio that gives SGLang just `window` tokens. It rounds the product down to whole pages."""
    ratios = (f"{min((window + page / 2) / full, 1):.{digits}f}" for digits in range(1, 17))
    return next(ratio for ratio in ratios if int(full * float(ratio)) // page * page == window)
