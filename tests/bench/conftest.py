import pytest
import torch

from fusedpool.bench.operations.rig import open_rig
from fusedpool.profiles.timing import Effort

ONE_TURN = Effort(seconds=0, turns=1)


@pytest.fixture
def plain_rig():
    with open_rig(torch.device("cpu"), "auto", ONE_TURN, stock=False) as rig:
        yield rig


@pytest.fixture
def stock_rig():
    pytest.importorskip("sglang", reason="SGLang is not installed")
    with open_rig(torch.device("cpu"), "auto", ONE_TURN, stock=True) as rig:
        yield rig
