"""Sessions: rows with one `session_id` are the turns of a conversation.

In AIPerf's form of Mooncake's columns, a row gives only its turn's new tokens, and the client sends the earlier turns
and their answers too. Other traces give the whole prompt in each row.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fusedpool.replay.trace import MAX_TOKENS, Ints, ReplayError, Trace
from fusedpool.replay.traces.blocks import made_up_block_tokens
from fusedpool.replay.traces.columns import Notes

Session = list[int]  # the ids of its turns, in order

_GUESS = "the log does not show what a session's turn holds; taking {}; if not, pass --turn-prompts {}"


def find_sessions(rows_by_name: Iterable[list[int]], trace: Trace) -> list[Session]:
    """The sessions of several turns. Turns go by their times if all have one, and otherwise as in the file."""
    return [
        rows if np.isnan(trace.arrivals[rows]).any() else sorted(rows, key=trace.arrivals.__getitem__)
        for rows in rows_by_name
        if len(rows) > 1
    ]


def gives_new_tokens(trace: Trace, sessions: Sequence[Session], hash_ids: Sequence[Ints], notes: Notes) -> bool:
    """Whether a row in Mooncake's columns gives only its turn's new tokens. A guess gets a note."""
    pairs = [pair for session in sessions for pair in pairwise(session)]
    # A whole prompt starts with the same block as the turn before, unless that turn had less than one block.
    num_same = num_other = 0
    for last, turn in pairs:
        if len(hash_ids[last]) and len(hash_ids[turn]):
            if hash_ids[last][0] == hash_ids[turn][0]:
                num_same += 1
            elif trace.prompts[last] >= trace.block_tokens:
                num_other += 1
    if num_same != num_other:
        return num_other > num_same
    lasts, turns = np.array(pairs).T
    holds_history = trace.prompts[turns] >= trace.prompts[lasts] + trace.outputs[lasts]
    if holds_history.all() and not np.isnan(trace.arrivals).any():
        notes[_GUESS.format("each as a whole prompt", "new")] += 1
        return False
    notes[_GUESS.format("each as its new tokens, sent after the earlier turns, as AIPerf does", "whole")] += 1
    return True


def link_turns(trace: Trace, sessions: Sequence[Session], *, every_turn: bool) -> Trace:
    """Make turns wait for the answer to the turn before: those without a time, or with `every_turn` all."""
    assert trace.delays is not None
    arrivals, follows = trace.arrivals.copy(), np.full(len(trace), -1)
    for session in sessions:
        for last, turn in pairwise(session):
            if every_turn or math.isnan(arrivals[turn]):
                follows[turn] = last
                arrivals[turn] = np.fmax(arrivals[turn], round(arrivals[last] + trace.delays[turn], 6))
    return replace(trace, arrivals=arrivals, follows=follows)


def with_history(trace: Trace, sessions: Sequence[Session]) -> Trace:
    """Put each session's earlier turns and their answers in front of a turn's new tokens, as a shared prefix."""
    prompts, outputs = trace.prompts.copy(), trace.outputs
    for session in sessions:
        for last, turn in pairwise(session):
            prompts[turn] += prompts[last] + outputs[last]
        if prompts[session[-1]] > MAX_TOKENS:
            raise ReplayError(f"a session's turns add up to a prompt over the limit of {MAX_TOKENS:,} tokens")
    block = made_up_block_tokens(prompts)
    prefixes = [np.zeros(0, np.int64)] * len(trace)
    if trace.prefixes is not None:  # Cut the file's blocks into smaller ones, which end closer to where a turn does.
        block = math.gcd(block, trace.block_tokens)
        prefixes = [np.add.outer(keys, np.arange(trace.block_tokens // block)).ravel() for keys in trace.prefixes]
    next_key = 0
    for session in sessions:
        first_keys, num_blocks = prefixes[session[0]], prompts[session[-1]] // block
        keys = np.concatenate([first_keys, next_key + np.arange(len(first_keys), num_blocks)])
        next_key += num_blocks
        for turn in session:
            prefixes[turn] = keys[: (prompts[turn] + outputs[turn]) // block]
    return replace(trace, prompts=prompts, prefixes=prefixes, block_tokens=block)
