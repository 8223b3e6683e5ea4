from collections import Counter

import pytest
import torch

from fusedpool.bench.scheduler.job import WORK
from fusedpool.bench.scheduler.placement import Operators, Transfers, on_device
from fusedpool.pools.pages import PagePool

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, a device is what it says it is")

DEVICE = "".join("cpu")  # as a server's comes through a pipe


def counted(function):
    """Launches, uploads, downloads and syncs."""
    seen = Counter()

    def note(work, operator):
        seen[work] += 1

    with Operators(note), Transfers(note):
        device, host = torch.arange(8, device=DEVICE), torch.arange(8)
        seen.clear()
        function(device, host)
    return tuple(seen[work] for work in WORK)


@pytest.mark.parametrize(
    ("function", "work"),
    [
        pytest.param(lambda t, host: (host + 1).sum().item(), (0, 0, 0, 0), id="host arithmetic"),
        pytest.param(lambda t, host: torch.ones(2, device="cpu") + 1, (0, 0, 0, 0), id="the host by name"),
        pytest.param(lambda t, host: torch.ones(2, device=torch.device("cpu")), (0, 0, 0, 0), id="as an object"),
        pytest.param(lambda t, host: torch.ones(2, device=host.device) + 1, (0, 0, 0, 0), id="beside a host tensor"),
        pytest.param(lambda t, host: torch.ones(2, device=t.device) + 1, (2, 0, 0, 0), id="beside a device tensor"),
        pytest.param(lambda t, host: t.new_empty(2)[:1].view(1, 1), (0, 0, 0, 0), id="allocation and views"),
        pytest.param(lambda t, host: t[:0] + 1, (0, 0, 0, 0), id="nothing to do"),
        pytest.param(lambda t, host: t.to(DEVICE).to(torch.int32), (1, 0, 0, 0), id="cast"),
        pytest.param(lambda t, host: host.to(DEVICE, non_blocking=True) + 1, (1, 1, 0, 0), id="upload"),
        pytest.param(lambda t, host: (host.to(DEVICE), host + 1), (0, 1, 0, 1), id="the source stays on the host"),
        pytest.param(lambda t, host: torch.tensor([1], device=DEVICE), (0, 1, 0, 1), id="from a list"),
        pytest.param(lambda t, host: t.copy_(host, non_blocking=True), (0, 1, 0, 0), id="copy up"),
        pytest.param(lambda t, host: host.copy_(t) + 1, (0, 0, 1, 1), id="copy down"),
        pytest.param(lambda t, host: t.to("cpu", non_blocking=True) + 1, (0, 0, 1, 0), id="download"),
        pytest.param(lambda t, host: t.cpu().tolist(), (0, 0, 1, 1), id="blocking download"),
        pytest.param(lambda t, host: t.tolist(), (0, 0, 1, 1), id="tolist"),
        pytest.param(lambda t, host: int(t.sum()), (1, 0, 1, 1), id="item"),
        pytest.param(lambda t, host: t[t], (1, 0, 0, 0), id="gather"),
        pytest.param(lambda t, host: t[[1, 2]], (1, 1, 0, 1), id="index from the host"),
        pytest.param(lambda t, host: t.nonzero(), (1, 0, 0, 1), id="size unknown"),
        pytest.param(lambda t, host: torch.ones(2, pin_memory=True), (0, 0, 0, 0), id="pinned"),
    ],
)
def test_work_is_counted_as_a_gpu_server_would_do_it(function, work):
    assert counted(function) == work


def test_what_a_pool_hands_out_is_on_the_device():
    handed_out = []
    counted(lambda t, host: handed_out.append(PagePool(4, device=DEVICE).alloc(2)))
    assert on_device(handed_out[0])
