import pytest
import torch

from fusedpool.bench.counting import WorkCounter, total
from fusedpool.bench.placement import WORK, on_device
from fusedpool.pools.pages import PagePool
from tests.rig.tools import package

DEVICE = "".join("cpu")  # not the interned string, as a server's is not


def counted(function):
    """Launches, uploads, downloads and syncs."""
    counter = WorkCounter(on_cpu=True)
    with counter.active():
        device, host = torch.arange(8, device=DEVICE), torch.arange(8)
        counter.take()
        function(device, host)
    counts = counter.take()
    return tuple(total(counts, work) for work in WORK)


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
        pytest.param(lambda t, host: t[t > 3], (2, 0, 0, 1), id="boolean mask"),
        pytest.param(lambda t, host: torch.repeat_interleave(t, output_size=28), (1, 0, 0, 0), id="size known"),
        pytest.param(lambda t, host: torch.ones(2, pin_memory=True), (0, 0, 0, 0), id="pinned"),
    ],
)
def test_work_is_counted_as_a_gpu_server_would_do_it(function, work):
    assert counted(function) == work


def test_what_a_pool_hands_out_is_on_the_device():
    handed_out = []
    counted(lambda t, host: handed_out.append(PagePool(4, device=DEVICE).alloc(2)))
    assert on_device(handed_out[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
def test_a_pools_triton_launch_counts_once():
    package("triton")
    pool, counter = PagePool(4, backend="triton"), WorkCounter(on_cpu=True)
    counter.start([pool])
    with counter.watch_triton():
        pool.alloc(1)
        pool.settle()
    assert counter.take() == {("launches", "fusedpool's pools"): 1, ("syncs", "fusedpool's pools"): 1}


def test_on_a_gpu_a_tensor_is_where_it_says_it_is():
    package("triton")
    counter = WorkCounter(on_cpu=False)
    with counter.active():
        host = torch.arange(8, device=DEVICE) + 1
        host.to("meta", non_blocking=True) + 1
    counts = counter.take()
    assert [total(counts, work) for work in WORK] == [1, 1, 0, 0]
