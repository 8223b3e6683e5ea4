"""The lines of a file, of standard input or of a folder of logs."""

import codecs
import gzip
import io
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from fusedpool.replay.trace import MAX_REQUESTS

MAX_LINE_CHARS = 1 << 20
MAX_JSON_CHARS = 1 << 28  # An object may hold a whole prompt, or a whole benchmark run.
MAX_TITLE_LINES = 100

_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class Lines:
    """Lines that are counted, and never longer than the limit. `name` and `number` say where the last one is."""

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
        with _open_text(path) as text:
            while line := text.readline(MAX_LINE_CHARS + 1):
                self.number += 1
                if "\0" in line:
                    raise ValueError("this is not a text file; save the trace as CSV or JSON lines")
                if len(line) > MAX_LINE_CHARS:
                    limit = MAX_JSON_CHARS if '{"' in line or "obj=" in line else MAX_LINE_CHARS
                    if not line.endswith("\n"):
                        line += text.readline(limit - MAX_LINE_CHARS)
                    if len(line) > limit:
                        raise ValueError(f"the line is over the limit of {limit:,} characters")
                if self.number > 2 * MAX_REQUESTS + MAX_TITLE_LINES:
                    raise ValueError(f"the file is too long for the limit of {MAX_REQUESTS:,} requests")
                yield line.lstrip("\N{BYTE ORDER MARK}")  # joined files keep theirs


@contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    if path == "-" and sys.stdin is None:
        raise OSError("it is closed")
    with ExitStack() as stack:
        stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        head, stream = _peek(stream)
        if head.startswith(b"\x1f\x8b"):
            head, stream = _peek(gzip.GzipFile(fileobj=stream))
        encoding = next((name for marks, name in _ENCODINGS if head.startswith(marks)), "utf-8-sig")
        # Only digits and column names matter, so text in another code page may turn to question marks.
        yield io.TextIOWrapper(stream, encoding, errors="replace")


def _peek(stream: Any) -> tuple[bytes, Any]:
    """The first bytes, and a stream that still starts with them. A pipe cannot seek, and may peek short."""
    head = stream.read(4)
    return head, io.BufferedReader(_Joined(head, stream))


class _Joined(io.RawIOBase):
    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))
