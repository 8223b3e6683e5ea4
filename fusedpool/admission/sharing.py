"""Finds how much of each running request's cached prefix stays in use when that request ends."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from fusedpool.admission.beginnings import Keys, num_common
from fusedpool.admission.counts import Ints, column


def mark_shared(table: Ints, cached_tokens: int, keys: Iterable[Keys], block_tokens: int) -> None:
    """Cut each request's `shared` from its whole cached prefix to the part that another running request holds too.

    That part is freed by the last of them to end, which is too late for the forecast to count on.

    Args:
        cached_tokens: the size of all those prefixes, with each token counted once.
        keys: those of each request's prompt, which are `block_tokens` apart.
    """
    shared = column(table, "shared")
    repeated = int(shared.sum()) - cached_tokens
    if repeated <= 0:
        shared[:] = 0
        return
    # In sorted order, the prefix that has the most in common with another is next to it.
    prefixes = [each[:count] for each, count in zip(keys, (shared // block_tokens).tolist(), strict=True)]
    order = sorted(range(len(prefixes)), key=prefixes.__getitem__)  # type: ignore[arg-type]
    common = np.array([0, *(num_common(prefixes[a], prefixes[b]) for a, b in pairwise(order)), 0]) * block_tokens
    by_keys = np.empty_like(shared)
    by_keys[order] = np.maximum(common[:-1], common[1:])
    # Keys miss what is shared within a block, such as a chat template of 20 tokens, and in an output. The cache's own
    # count says how much that is, and each request gets a part of it in proportion to the rest of its prefix.
    rest, missed = shared - by_keys, max(repeated - int(common.sum()), 0)
    shared[:] = by_keys + rest * missed // max(int(rest.sum()), 1)
