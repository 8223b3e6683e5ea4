import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported. Compile tests use a process of their own.

from tests.rig.targets import Rig, params


@pytest.fixture(params=params())
def rig(request):
    """Each back end that can run here, with guard regions round all its memory."""
    rig = Rig(request.param)
    yield rig
    rig.check_guards()
