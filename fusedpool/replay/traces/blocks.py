"""The size of a block: how many prompt tokens one of `hash_ids` stands for. No format states it."""

import numpy as np
from numpy.typing import NDArray

from fusedpool.replay.trace import BLOCK_TOKENS, MAX_TOKENS, Ints
from fusedpool.replay.traces.columns import Notes

_POWERS = [1 << shift for shift in range(MAX_TOKENS.bit_length())]
_MOST = 0.9  # of the requests
_MOST_KEYS = 1 << 23  # that a reader makes up for one trace: 64 MB


def infer_block_tokens(prompts: Ints, counts: Ints, given: int | None, notes: Notes) -> int:
    """The block size that gives each prompt as many blocks as it has ids (`counts`). A guess gets a note."""
    prompts, counts = prompts[counts > 0], counts[counts > 0]
    if not len(counts):
        return given or BLOCK_TOKENS
    size, is_sure = _infer(prompts, counts)
    if given is None and not is_sure:
        notes[f"hash_ids do not show their block size; taking {size:,} tokens; if not, pass --block-tokens"] += 1
    elif given is not None and is_sure and not _fits(prompts, counts, given).all():
        notes[f"--block-tokens is {given:,}, but the prompts have one of hash_ids for every {size:,} tokens"] += 1
    return given or size


def made_up_block_tokens(lengths: Ints) -> int:
    """The block size for keys that a reader makes up for requests of these lengths: as small as memory allows."""
    return 1 << (int(lengths.sum()) // _MOST_KEYS).bit_length()


def _infer(prompts: Ints, counts: Ints) -> tuple[int, bool]:
    """The likeliest block size, and whether it is certain."""
    # Most traces give a last, partial block an id too. Some name only whole blocks.
    several = counts > 1
    longest = np.min((prompts[several] - 1) // (counts[several] - 1), initial=MAX_TOKENS)
    with_partial = range(np.max((prompts + counts - 1) // counts), longest + 1)
    only_whole = range(np.max(prompts // (counts + 1)) + 1, np.min(prompts // counts) + 1)
    if not several.any():  # One id each says little: it may name a shared system prompt.
        return BLOCK_TOKENS, bool(_fits(prompts, counts, BLOCK_TOKENS).all())
    # Few or equal lengths leave a choice of sizes, of which the power of two is meant.
    for sizes in (with_partial, only_whole):
        if powers := [size for size in _POWERS if size in sizes]:
            return powers[0], True
    if sizes := with_partial or only_whole:
        return sizes[0], len(sizes) == 1
    for size in _POWERS:
        if (share := _fits(prompts, counts, size).mean()) >= _MOST:
            return size, bool(share == 1)
    # The ids may name only the start of each prompt. They cannot name more than all of it.
    room = np.median(prompts[several] / (counts[several] - 1))
    return max((size for size in _POWERS if size < room and size <= BLOCK_TOKENS), default=1), False


def _fits(prompts: Ints, counts: Ints, size: int) -> NDArray[np.bool_]:
    return np.asarray(np.abs(prompts - counts * size) < size)
