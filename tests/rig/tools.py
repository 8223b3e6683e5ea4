"""Finds the compilers that some tests need."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"


def missing(what):
    """Skip, unless this is a run that promised to have every tool."""
    if os.environ.get("FUSEDPOOL_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{what} is missing, and FUSEDPOOL_REQUIRE_TOOLS=1 allows no skip")
    pytest.skip(f"{what} is missing")


def program(name):
    return shutil.which(name) or missing(f"the program {name}")


def package(name):
    if importlib.util.find_spec(name) is None:
        missing(f"the package {name}")
