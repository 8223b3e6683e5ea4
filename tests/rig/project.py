"""The `[project]` table of `pyproject.toml`."""

import sys

from tests.rig.tools import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest needs it there too.

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
