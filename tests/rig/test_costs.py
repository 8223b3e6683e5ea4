import pytest
import torch

from tests.rig.costs import Counts, OperatorCounter


def counted(function):
    device, host, counts = torch.arange(8), torch.arange(8), Counts()
    with OperatorCounter(counts, [host]):
        function(device, host)
    return counts.launches, counts.host_syncs


@pytest.mark.parametrize(
    ("function", "launches", "syncs"),
    [
        pytest.param(lambda t, host: t[2:6].view(2, 2)[:, None], 0, 0, id="views"),
        pytest.param(lambda t, host: torch.empty(4), 0, 0, id="allocation"),
        pytest.param(lambda t, host: torch.cat([t // 2, torch.arange(3)]), 3, 0, id="kernels"),
        pytest.param(lambda t, host: t.sum().item(), 1, 1, id="item"),
        pytest.param(lambda t, host: torch.unique(t), 1, 1, id="unique"),
        pytest.param(lambda t, host: t.nonzero(), 1, 1, id="nonzero"),
        pytest.param(lambda t, host: t[t > 3], 2, 1, id="boolean mask"),
        pytest.param(lambda t, host: t[t], 1, 0, id="gather"),
        pytest.param(lambda t, host: t.__setitem__(t.clone(), 0), 2, 1, id="scalar assignment"),
        pytest.param(lambda t, host: t.index_fill_(0, t.clone(), 0), 2, 0, id="index_fill_"),
        pytest.param(lambda t, host: torch.repeat_interleave(t), 1, 1, id="repeat of unknown size"),
        pytest.param(lambda t, host: torch.repeat_interleave(t, output_size=28), 1, 0, id="repeat of known size"),
        pytest.param(lambda t, host: (host[1:] % 4 == 1).sum().item(), 0, 0, id="host arithmetic"),
        pytest.param(lambda t, host: torch.tensor([1, 2]).sum().item(), 0, 0, id="python values"),
        pytest.param(lambda t, host: (t + host).sum().item(), 2, 1, id="host meets device"),
    ],
)
def test_counts_are_those_that_a_gpu_would_see(function, launches, syncs):
    assert counted(function) == (launches, syncs)
