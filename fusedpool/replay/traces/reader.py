"""From a request log in any known format, however it was saved, to a trace."""

import csv
import gzip
import warnings
import zlib
from array import array
from contextlib import closing, suppress

import numpy as np

from fusedpool.replay.trace import MAX_REQUESTS, Ints, ReplayError, Trace
from fusedpool.replay.traces.blocks import infer_block_tokens
from fusedpool.replay.traces.cells import parse_cell, parse_prefixes, parse_time, parse_tokens
from fusedpool.replay.traces.columns import Layout, Notes, Row
from fusedpool.replay.traces.formats import read_rows
from fusedpool.replay.traces.lines import Lines
from fusedpool.replay.traces.units import SECONDS_PER_UNIT, infer_unit


def read_trace(
    path: str, *, limit: int | None = None, time_unit: str | None = None, block_tokens: int | None = None
) -> Trace:
    """Read a file, a folder of logs, or standard input for "-", and keep the `limit` requests that arrive first.

    What is guessed or left out is warned of.
    """
    lines, notes = Lines(path), Notes()
    name, table = lines.name, _Table(notes)
    try:
        with closing(iter(lines)) as text:
            for row in read_rows(text, notes):
                table.add(row)
    except ReplayError as error:
        raise ReplayError(f"{name}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ReplayError(f"{lines.name}, line {lines.number}: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ReplayError(f"{lines.name}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise ReplayError(f"cannot read {lines.name}: {error.strerror or error}") from None
    if not table.times:
        raise ReplayError("; ".join([f"{name}: the file holds no requests", *_sentences(notes)]))
    trace = table.trace(name, limit, time_unit, block_tokens)
    for sentence in _sentences(notes):
        warnings.warn(f"{name}: {sentence}", stacklevel=2)
    return trace


def _sentences(notes: Notes) -> list[str]:
    return [note.replace("{}", f"{count:,} request{'s' * (count != 1)}") for note, count in notes.items()]


class _Table:
    """The requests in the order of the file."""

    def __init__(self, notes: Notes) -> None:
        self.times, self._prompts, self._outputs, self._caps = array("d"), array("q"), array("q"), array("q")
        self._prefixes: list[Ints] = []
        self._layout, self._dated = Layout(()), False
        self._notes = notes

    def add(self, row: Row) -> None:
        if len(self.times) == MAX_REQUESTS:
            raise ValueError(f"the trace is over the limit of {MAX_REQUESTS:,} requests")
        names, cells = row.layout.names, row.cells
        time, dated = parse_cell(parse_time, names[0], cells[0], row.decimal)
        prompt = parse_cell(parse_tokens, names[1], cells[1], row.decimal)
        output = parse_cell(parse_tokens, names[2], cells[2], row.decimal)
        if self.times and dated != self._dated:
            raise ValueError(f"{names[0]} mixes dates and plain numbers")
        if self.times and row.layout.unit != self._layout.unit:
            raise ValueError(f"{names[0]} is not in the unit of {self._layout.names[0]} above; use one of the two")
        self._layout, self._dated = row.layout, dated
        self.times.append(time)
        self._prompts.append(prompt)
        self._outputs.append(output)
        self._caps.append(self._cap(row, output))
        self._prefixes.append(parse_prefixes(row.hash_ids, prompt, 1))  # cut to whole blocks once their size is known

    def trace(self, name: str, limit: int | None, time_unit: str | None, block_tokens: int | None) -> Trace:
        times, prompts, outputs, caps = map(np.asarray, (self.times, self._prompts, self._outputs, self._caps))
        if rival := self._layout.rival:
            self._notes[f"reading arrivals from {self._layout.names[0]}, not from {rival}; keep only one"] += 1
        unit = "s" if self._dated else time_unit or infer_unit(times, self._layout, self._notes)
        # Whole microseconds, so that spelling does not change the replay.
        arrivals = np.round((times - times.min()) * SECONDS_PER_UNIT[unit], 6)
        counts = np.fromiter(map(len, self._prefixes), np.int64)
        block_tokens = infer_block_tokens(prompts, counts, block_tokens, self._notes)
        counts = np.minimum(counts, prompts // block_tokens)
        contents = np.zeros(len(times), np.int64)
        for index in np.flatnonzero(counts):
            contents[index] = self._prefixes[index][counts[index] - 1]
        # Ties go by size, then by content, so that row order does not change the replay.
        kept = np.argsort(arrivals, kind="stable")[:limit]
        order = kept[np.lexsort([key[kept] for key in (caps, contents, outputs, prompts, arrivals)])]
        prefixes = [self._prefixes[index][: counts[index]] for index in order] if counts.any() else None
        asked = caps[order] if caps.any() else None
        return Trace(name, arrivals[order], prompts[order], outputs[order], prefixes, block_tokens, asked)

    def _cap(self, row: Row, output: int) -> int:
        if not row.cap:
            return 0
        with suppress(ValueError):
            if (cap := parse_tokens(row.cap, row.decimal)) >= output:
                return cap
        # Clients ask for no limit with 0, -1 or a huge number. Admission then counts on far more than the output.
        self._notes["no usable limit on the output of {}; to admit as SGLang would, pass --max-new-tokens"] += 1
        return 0
