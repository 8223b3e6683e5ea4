import atexit
import os
import shutil
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported. Compile tests use a process of their own.

os.environ["FUSEDPOOL_TUNED_DIR"] = tempfile.mkdtemp(prefix="fusedpool-tuned-")  # never the user's own tables
atexit.register(shutil.rmtree, os.environ["FUSEDPOOL_TUNED_DIR"], ignore_errors=True)

from tests.rig.targets import Rig, params  # noqa: E402


@pytest.fixture(params=params())
def rig(request):
    """Each back end that can run here, with guard regions round all its memory."""
    rig = Rig(request.param)
    yield rig
    rig.check_guards()
