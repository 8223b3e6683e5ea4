import pytest
import torch

from fusedpool.bench.runner import open_rig
from fusedpool.bench.stock import load_sglang


@pytest.fixture
def plain_rig():
    with open_rig(torch.device("cpu"), "auto", None) as rig:
        yield rig


@pytest.fixture
def stock_rig():
    pytest.importorskip("sglang", reason="SGLang is not installed")
    with open_rig(torch.device("cpu"), "auto", load_sglang()) as rig:
        yield rig
