"""Installs the package as users do, outside the checkout, and runs its main job there."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from fusedpool.cli import main
from tests.replay.model_configs import GPT_OSS_120B, save
from tests.rig.tools import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def flags_in(output):
    return [line for line in output.splitlines() if line.startswith("SGLang: ")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "-q", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=folder / "clone")  # The wheel is built from the sdist.
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_replays_plans_and_carries_its_kernel_sources(source, sources, tmp_path, capsys):
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    # Borrow torch and the rest. A path in a .pth file does not bring the checkout's editable install with it.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", sources[source], cwd=tmp_path)

    installed = Path(run(python, "-c", "import fusedpool; print(fusedpool.__file__)", cwd=tmp_path).strip()).parent
    assert installed == site / "fusedpool"
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "fusedpool", cwd=ROOT).split()
    assert "fusedpool/py.typed" in tracked and [path for path in tracked if not (site / path).exists()] == []
    replay = ["replay", "--burst", "8x100x20", "--model", "swa", "--verify", "--json"]
    report = json.loads(run(python.with_name("fusedpool"), *replay, cwd=tmp_path))
    assert (report["completed"], report["backend"], report["marker_mismatches"]) == (8, "cpu", 0)

    config = save(tmp_path / "model", GPT_OSS_120B)
    plan = ["replay", "--burst", "6x1500x8", "--model-config", str(config), "--gpu", "H100", "--tp", "2", "--fit"]
    assert main(plan) == 0
    here, there = capsys.readouterr().out, run(python.with_name("fusedpool"), *plan, cwd=tmp_path)
    assert len(flags_in(here)) == 2 and flags_in(there) == flags_in(here)
