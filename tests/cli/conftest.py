from typing import NamedTuple

import pytest

from fusedpool.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Run `fusedpool` in this process, with words from a string and then whole arguments."""

    def run(words, *arguments):
        status = main([*words.split(), *map(str, arguments)])
        return Result(status, *capsys.readouterr())

    return run
