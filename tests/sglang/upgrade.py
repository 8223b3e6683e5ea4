"""`make sglang-upgrade`: shows what another SGLang has changed under each feature, and runs that feature's tests on it.

The other SGLang runs on the installed one's dependencies, and passes for the tested release, so every feature serves.
"""

import ast
import difflib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fusedpool.sglang.startup import fingerprint, status
from fusedpool.sglang.startup.catalog import ALL_TRAITS
from tests.rig.tools import ROOT

TESTS = {  # files in this folder, without their `test_`
    fingerprint.START_UP: "plugin server",
    "admission": "admission grid",
    "conversations": "conversations",
    "pools": "against_stock beam_search engine frees mamba recovery set_ups storage_back_ends unpaired",
    "fused_step": "decode draft_engines drafts engine scheduling tracking",
    "state_slots": "state_slots",
    "unified": "unified unified_chain",
    "disaggregation": "disaggregation worker_set_ups",
}


def source_at(package, place):
    """The lines that define `file:name`, without comments or layout. A member that is only set on `self` has one."""
    file, _, name = place.partition(":")
    module = fingerprint.parse((package / file).read_bytes() if (package / file).exists() else b"")
    nodes = fingerprint.find(module, name)
    return "\n".join(map(ast.unparse, nodes)).splitlines() or [f"({fingerprint.signature_of(module, name)})"]


def run_tests(package, feature):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sglang").symlink_to(package.resolve())
        env = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
        files = [f"tests/sglang/test_{name}.py" for name in TESTS[feature].split()]
        return subprocess.call([sys.executable, "-m", "pytest", "-q", "-n", "2", *files], env=os.environ | env) == 0


def main(package):
    changed = {name: places for name in TESTS if (places := fingerprint.changes(package, name, ALL_TRAITS))}
    for feature, places in changed.items():
        print(f"== {feature}: {len(places)} changed")
        for place in places:
            old, new = source_at(status.sglang_folder(), place), source_at(package, place)
            print(*difflib.unified_diff(old, new, f"tested {place}", f"new {place}", lineterm=""), sep="\n", flush=True)
    passed = {feature: run_tests(package, feature) for feature in changed}
    lines = [f"{feature}: its tests {'pass' if ok else 'FAIL'}" for feature, ok in passed.items()]
    print(*lines or ["No feature relies on code that has changed."], sep="\n")
    return int(not all(passed.values()))


def fetch(release):
    target = ROOT / ".cache" / f"sglang-{release}"
    if not target.exists():
        install = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, f"sglang=={release}"
        if subprocess.call(install):
            sys.exit(f"{release} is neither a release of SGLang nor the folder of its package")
    return target / "sglang"


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if Path(sys.argv[1], "srt").is_dir() else fetch(sys.argv[1])))
