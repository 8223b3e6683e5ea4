"""The lines of a file, of standard input or of a folder of logs."""

import io
import os
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

from webencodings import IncrementalDecoder
from xopen import xopen

from fusedpool.replay.trace import MAX_REQUESTS

MAX_LINE_CHARS = 1 << 20
MAX_JSON_CHARS = 1 << 28  # An object may hold a whole prompt, or a whole benchmark run.
MAX_TITLE_LINES = 100
_CHUNK_BYTES = 1 << 16


class Lines:
    """The lines of a log, each within the limits. `name` and `number` say where the last line was read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self.number = 0

    def __iter__(self) -> Generator[str, None, None]:
        if self._path in ("-", "") or not Path(self._path).is_dir():
            yield from self._read(self._path)
            return
        # SGLang starts a new file every hour.
        if not (files := sorted(file for file in Path(self._path).glob("[!.]*.log*") if file.is_file())):
            raise OSError("it is a folder with no *.log files")
        for file in files:
            self.name, self.number = str(file), 0
            yield from self._read(self.name)
        self.name = self._path

    def _read(self, path: str) -> Iterator[str]:
        line = ""
        for piece in _pieces(path):
            if not line:
                self.number, limit = self.number + 1, MAX_LINE_CHARS
            if "\0" in piece:
                raise ValueError("this is not a text file; save the trace as CSV or JSON lines")
            line += piece
            if len(line) > limit == MAX_LINE_CHARS and ('{"' in line or "obj=" in line):
                limit = MAX_JSON_CHARS
            if len(line) > limit:
                raise ValueError(f"the line is over the limit of {limit:,} characters")
            if self.number > 2 * MAX_REQUESTS + MAX_TITLE_LINES:
                raise ValueError(f"the file is too long for the limit of {MAX_REQUESTS:,} requests")
            if line.endswith("\n"):
                yield line.lstrip("\N{BYTE ORDER MARK}")  # Files that were joined keep their marks.
                line = ""
        if line:
            yield line


def _pieces(path: str) -> Iterator[str]:
    """The file's text, cut after each line and wherever a line is long."""
    if path == "-" and sys.stdin is None:
        raise OSError("it is closed")
    decoder = io.IncrementalNewlineDecoder(IncrementalDecoder("utf-8"), translate=True)
    # A file that is opened by its descriptor has no name, so xopen goes by the content and not by a wrong suffix.
    with sys.stdin.buffer if path == "-" else open(os.open(path, os.O_RDONLY), "rb") as file:
        try:
            with xopen(file, "rb", threads=0) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    yield from io.StringIO(decoder.decode(chunk))
        except Exception as error:  # Each kind of compression has errors of its own.
            raise OSError(f"its data is damaged or cut short ({error})") from None
    yield from io.StringIO(decoder.decode(b"", final=True))
