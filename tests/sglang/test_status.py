import subprocess
import sys

import pytest

from fusedpool.sglang.startup import status
from tests.rig.project import PROJECT


@pytest.mark.parametrize(
    ("version", "entry_points", "environment", "words"),
    [
        (None, [], {}, "SGLang is not installed"),
        ("1.0.1", [], {}, "entry point is not installed"),
        ("1.0.1", ["ours"], {"FUSEDPOOL_DISABLE": "1"}, "turned off by FUSEDPOOL_DISABLE"),
        ("1.0.1", ["ours"], {"SGLANG_PLUGINS": "other"}, "left out of SGLANG_PLUGINS"),
        ("2.0.1", ["ours"], {}, "SGLang 2.0.1 is untested (tested: 1.0.1), so the plugin steps aside"),
        ("1.0.1+cpu", ["ours"], {"FUSEDPOOL_DISABLE": "0", "SGLANG_PLUGINS": "a, fusedpool"}, "installed and on"),
    ],
)
def test_the_status_names_what_would_keep_the_plugin_out(version, entry_points, environment, words, monkeypatch):
    monkeypatch.setattr(status, "sglang_version", lambda: version)
    monkeypatch.setattr(status.metadata, "entry_points", lambda **_: entry_points)
    monkeypatch.setattr(status.os, "environ", environment)
    assert words in status.describe()


def test_the_entry_point_loads_without_importing_sglang():
    target = PROJECT["entry-points"][status.GROUP][status.NAME]
    script = f"import pkgutil, sys; assert callable(pkgutil.resolve_name({target!r})); print('sglang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
