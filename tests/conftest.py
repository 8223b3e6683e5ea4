import atexit
import os
import shutil
import tempfile
from functools import partial

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported. Compile tests use a process of their own.

os.environ["FUSEDPOOL_TUNED_DIR"] = tempfile.mkdtemp(prefix="fusedpool-tuned-")  # never the user's own tables
atexit.register(shutil.rmtree, os.environ["FUSEDPOOL_TUNED_DIR"], ignore_errors=True)

from tests.rig import emulator  # noqa: E402
from tests.rig.targets import Rig, params  # noqa: E402


@pytest.fixture(params=params())
def rig(request):
    """Each back end that can run here, with guard regions round all its memory."""
    rig = Rig(request.param)
    yield rig
    rig.check_guards()


@pytest.fixture
def plant_in_kernels(tmp_path, monkeypatch):
    """Have the emulators build from a copy of the C++ with a bug in it, to see that a check can fail."""

    def plant(header, sound, broken):
        csrc = shutil.copytree(emulator.CSRC, tmp_path / "csrc")
        text = (csrc / header).read_text()
        if sound not in text:
            pytest.fail(f"{header} has changed: plant this bug in another way")
        (csrc / header).write_text(text.replace(sound, broken))
        monkeypatch.setattr(emulator, "runner_for", partial(emulator.runner_for, csrc=csrc))

    return plant
