"""Takes many decode steps in one, so that an output of millions of tokens is replayed in seconds.

A leap comes only after a long run of steps in which no request started or left. It ends well before the next request
does, and before memory runs out, so the steps around every event are still replayed one by one.
"""

from dataclasses import replace

import numpy as np

from fusedpool.replay import windows
from fusedpool.replay.batch import Batch
from fusedpool.replay.config import Config
from fusedpool.replay.eviction import Evictor
from fusedpool.replay.memory import Memory

QUIET_STEPS = 4096  # that are replayed one by one before a leap; also the fewest that are worth a leap
_MARGIN_TOKENS = 1024  # that each request has yet to write after a leap


def leap(config: Config, memory: Memory, evictor: Evictor, running: Batch, seconds: float) -> int:
    """Grow the running requests by as many decodes as fit in `seconds` and in memory. Return how many, or 0."""
    tokens_per_step = sum(config.draft_accept**num_drafts for num_drafts in range(config.draft_tokens + 1))
    num_steps = (int((running.final_lens - running.lens).min()) - _MARGIN_TOKENS) / tokens_per_step
    if step_seconds := config.step_seconds(len(running) * (1 + config.draft_tokens)):
        num_steps = min(num_steps, seconds / step_seconds - 1)
    num_steps = int(num_steps)
    while num_steps >= QUIET_STEPS:
        ahead = replace(running, lens=running.lens + round(num_steps * tokens_per_step))
        needed = memory.growth(running, ahead.lens)
        if config.windowed:
            ends = windows.evictable(config, ahead) // config.page_size * config.page_size
            ahead.evicted = np.maximum(running.evicted, ends)
            needed = needed._replace(window=max(needed.window - int((ahead.evicted - running.evicted).sum()), 0))
        if min(evictor.left(needed).values()) >= 0 and evictor.make_room(needed):
            memory.leap(running, ahead.lens, ahead.evicted)
            return num_steps
        num_steps //= 2
    return 0
