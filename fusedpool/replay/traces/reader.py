"""From a request log in any known format, however it was saved, to a trace."""

import csv
import math
import re
import warnings
from array import array
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import numpy as np

from fusedpool.replay.trace import MAX_REQUESTS, NO_LIMIT, Ints, ReplayError, Trace
from fusedpool.replay.traces.blocks import infer_block_tokens
from fusedpool.replay.traces.cache_hits import with_cache_hits
from fusedpool.replay.traces.cells import parse_cap, parse_cell, parse_delay, parse_prefixes, parse_time, parse_tokens
from fusedpool.replay.traces.columns import HIDDEN, Layout, Notes, Row, key_of
from fusedpool.replay.traces.formats import read_rows
from fusedpool.replay.traces.lines import Lines
from fusedpool.replay.traces.sessions import find_sessions, gives_new_tokens, link_turns, with_history
from fusedpool.replay.traces.units import infer_unit, seconds_from_first

_UNKNOWN_CAP = -2
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_BAD_CAP = "the output of {} is over its limit, so taking no limit, the worst case; if not, pass --max-new-tokens"
_NOTABLE_HIT_RATE = 0.01  # Below it, a hit that is matched to the wrong request changes too little to speak of.
_MATCHED_HITS = (
    "cached_tokens do not say whose prefix a request shared, so matching each hit to an earlier request by its "
    "length; to replay without hits, pass --no-prefix-cache"
)


def read_trace(
    path: str,
    *,
    limit: int | None = None,
    time_unit: str | None = None,
    block_tokens: int | None = None,
    turn_prompts: str | None = None,
) -> Trace:
    """Read a file, a folder of logs, or standard input for "-", and keep the `limit` requests that arrive first.

    `turn_prompts` is "new" or "whole": what the row of a session's turn gives. Each option that is None is inferred.
    Whatever is guessed or left out gets a warning.
    """
    lines, notes = Lines(path), Notes()
    name, table = lines.name, _Table(notes)
    try:
        with closing(iter(lines)) as text:
            for row in read_rows(text, notes):
                table.add(row)
        if not table:
            raise ReplayError("; ".join(["the file holds no requests", *_sentences(notes)]))
        trace = table.with_sessions(table.in_file_order(name, time_unit, block_tokens), turn_prompts)
    except ReplayError as error:
        raise ReplayError(f"{name}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ReplayError(f"{lines.name}, line {lines.number}: {error}") from None
    except OSError as error:
        raise ReplayError(f"cannot read {lines.name}: {error.strerror or error}") from None
    trace = table.in_arrival_order(trace, limit)
    for sentence in _sentences(notes):
        warnings.warn(f"{name}: {sentence}", stacklevel=2)
    return trace


def _sentences(notes: Notes) -> list[str]:
    return [note.replace("{}", "1 request" if count == 1 else f"{count:,} requests") for note, count in notes.items()]


class _Table:
    """The values of the rows, in the order of the file."""

    def __init__(self, notes: Notes) -> None:
        self._times, self._delays, self._latencies = array("d"), array("d"), array("d")
        self._prompts, self._outputs, self._caps, self._cached = array("q"), array("q"), array("q"), array("q")
        self._hash_ids: list[Ints] = []
        self._sessions: defaultdict[str, list[int]] = defaultdict(list)  # the rows of each
        self._layout = Layout("", "", "")  # of the last row with a time
        self._has_dates = self._has_caps = False
        self._points_could_group: set[bool] = set()  # for the times with a point, where the decimal mark is unknown
        self._notes = notes

    def __len__(self) -> int:
        return len(self._times)

    def add(self, row: Row) -> None:
        if len(self) == MAX_REQUESTS:
            raise ValueError(f"the trace is over the limit of {MAX_REQUESTS:,} requests")
        time, delay = (math.nan, self._delay(row)) if row.session and not row.arrival else (self._time(row), 0.0)
        prompt = parse_cell(parse_tokens, row.layout.prompt, row.prompt, row.decimal)
        output = parse_cell(parse_tokens, row.layout.output, row.output, row.decimal)
        cached = parse_cell(parse_tokens, "cached_tokens", row.cached, row.decimal) if row.cached else 0
        if row.session:
            self._sessions[row.session].append(len(self))
        self._times.append(time)
        self._delays.append(delay)
        self._latencies.append(row.latency)
        self._prompts.append(prompt)
        self._outputs.append(output)
        self._caps.append(self._cap(row, output))
        self._cached.append(min(cached, prompt))
        self._hash_ids.append(parse_prefixes(row.hash_ids, prompt))  # cut to whole blocks once their size is known

    def in_file_order(self, name: str, time_unit: str | None, block_tokens: int | None) -> Trace:
        """The rows as they are. A turn that has a delay in place of a time arrives at NaN."""
        times, prompts, layout = np.asarray(self._times), np.asarray(self._prompts), self._layout
        if self._points_could_group == {True}:
            self._notes[
                f"reading the points in {layout.arrival} as decimal marks; if they group thousands, remove them"
            ] += 1
        if layout.rival:
            self._notes[f"reading arrivals from {layout.arrival}, not from {layout.rival}; keep only one"] += 1
        unit = "s" if self._has_dates else time_unit or infer_unit(times[~np.isnan(times)], layout, self._notes)
        arrivals = seconds_from_first(times, unit)
        counts = np.fromiter(map(len, self._hash_ids), np.int64)
        block_tokens = infer_block_tokens(prompts, counts, block_tokens, self._notes)
        counts = np.minimum(counts, prompts // block_tokens)
        prefixes = [keys[:count] for keys, count in zip(self._hash_ids, counts, strict=True)] if counts.any() else None
        unknown = (np.asarray(self._caps) == _UNKNOWN_CAP) | (not self._has_caps)
        caps = np.where(unknown, NO_LIMIT, self._caps) if self._has_caps else None
        trace = Trace(name, arrivals, prompts, np.asarray(self._outputs), prefixes, block_tokens, caps)
        return replace(trace, unknown_caps=unknown) if unknown.any() else trace

    def with_sessions(self, trace: Trace, turn_prompts: str | None) -> Trace:
        if not (sessions := find_sessions(self._sessions.values(), trace)):
            return trace
        if turn_prompts:
            only_new = turn_prompts == "new"
        else:
            could_be_aiperf = key_of(self._layout.prompt) == "inputlength"
            only_new = could_be_aiperf and gives_new_tokens(trace, sessions, self._hash_ids, self._notes)
        trace = link_turns(replace(trace, delays=np.asarray(self._delays)), sessions, every_turn=only_new)
        return with_history(trace, sessions) if only_new else trace

    def in_arrival_order(self, trace: Trace, limit: int | None) -> Trace:
        """Requests that arrive together go by size and then by content, so that row order does not matter."""
        cached, contents = np.asarray(self._cached), np.zeros(len(self), np.int64)
        for index, keys in enumerate(self._hash_ids if trace.prefixes else ()):
            contents[index] = keys[-1] if len(keys) else 0
        kept = np.argsort(trace.arrivals, kind="stable")[:limit]
        ties = (cached, np.asarray(self._caps), contents, trace.outputs, trace.prompts, trace.arrivals)
        order = kept[np.lexsort([key[kept] for key in ties])]
        trace = trace.take(order)
        if trace.prefixes is None and cached[order].any():
            if cached[order].sum() >= _NOTABLE_HIT_RATE * trace.prompts.sum():
                self._notes[_MATCHED_HITS] += 1
            return with_cache_hits(trace, cached[order], np.asarray(self._latencies)[order])
        return trace

    def _time(self, row: Row) -> float:
        name = row.layout.arrival
        time, is_date = parse_cell(parse_time, name, row.arrival, row.decimal)
        if self._times and is_date != self._has_dates:
            raise ValueError(f"{name} mixes dates and plain numbers")
        if self._times and row.layout.unit != self._layout.unit:
            raise ValueError(f"{name} is not in the unit of {self._layout.arrival} above; use one of the two")
        if row.decimal is None and not is_date and "." in row.arrival:
            self._points_could_group.add(bool(_THOUSANDS.fullmatch(row.arrival)))
        self._layout, self._has_dates = row.layout, is_date
        return time

    def _delay(self, row: Row) -> float:
        """The pause before a session's turn that has no time. Without a delay, AIPerf sends the turn at once."""
        if row.session not in self._sessions:
            raise ValueError(
                f"the first turn of session {row.session[:40]!r} has no {row.layout.arrival}, and a delay counts only "
                "from an earlier turn; give each session's first turn a time, or replay the log of a run"
            )
        return parse_cell(parse_delay, "delay", row.delay, row.decimal) if row.delay else 0.0

    def _cap(self, row: Row, output: int) -> int:
        """In a log that records limits, a request without one has set none."""
        if row.cap is None:
            return NO_LIMIT
        self._has_caps = True
        if row.cap == HIDDEN:
            return _UNKNOWN_CAP
        if row.cap == "0" and not output:  # such as an embedding
            return 0
        cap = parse_cell(parse_cap, "the output limit", row.cap, row.decimal)
        if cap == NO_LIMIT or cap >= output:
            return cap
        self._notes[_BAD_CAP] += 1
        return _UNKNOWN_CAP
