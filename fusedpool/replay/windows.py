"""When SGLang gives up window pages.

SGLang's prefix cache takes each prefilled chunk, frees the chunk's window pages but for the last window, and keeps that
window locked while the request runs. The window of the request's output comes on top. Where the replay's own prefix
cache does not hold the prompt, the request holds as many pages in one run, by evicting `locked` tokens later.
"""

import numpy as np

from fusedpool.admission.counts import sliding_tokens, whole_pages
from fusedpool.replay.batch import Batch
from fusedpool.replay.config import Config
from fusedpool.replay.trace import Ints


def lock_prompts(config: Config, chunk: Batch, starts: Ints) -> None:
    """Note what stays locked of requests that have just prefilled from `starts`."""
    page, kept = config.page_size, config.kept_tokens
    ends = chunk.lens // page * page
    new = ends - starts // page * page
    # The lock takes whole chunks until they cover the window.
    chunk.locked[:] = np.minimum(kept + new * (new < kept), np.maximum(ends - chunk.evicted, 0))


def evictable(config: Config, batch: Batch, lag: int = 1) -> Ints:
    """The token up to which each request can give up its window pages.

    SGLang goes by the tokens that it has read, which `lag` a step behind, except just after a prefill.
    """
    page, kept = config.page_size, config.kept_tokens
    own = np.maximum(np.minimum(batch.lens, batch.prefill_lens), batch.lens - lag - kept) // page * page
    ends: Ints = np.minimum(own - batch.locked, batch.lens - config.window_behind)
    return ends


def due(config: Config, batch: Batch, lag: int) -> Ints | None:
    """`evictable`, for the decoding requests that are a whole interval past their window. None if there are none."""
    late = batch.lens - lag - batch.evicted - batch.locked >= config.window_behind + config.eviction_interval
    late &= batch.lens > batch.prefill_lens  # Until its first decode, a request's prefill may still be running.
    return evictable(config, batch, lag) * late if late.any() else None


def least_tokens(config: Config, prompt: int, output: int) -> int:
    """The window tokens that a request needs, alone and in the smallest chunks."""
    page, window, ahead = config.page_size, config.window_behind, 1 + config.draft_tokens
    sliding = max(sliding_tokens(window, ahead, page), config.kept_tokens + page)
    beside_lock = min(prompt // page * page, config.kept_tokens) + prompt % page + min(output, window)
    return whole_pages(min(max(sliding, beside_lock), prompt + output + config.draft_tokens), page)
