"""What attention code calls inside CUDA graphs can be captured, and reads its inputs afresh at each replay."""

import pytest
import torch

from fusedpool import WindowPool, count_mismatches, fill_slots, warm_up
from fusedpool.runtime.backends import cupy_variant
from tests.rig import tools

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["triton", cupy_variant()])
def backend(request):
    tools.package("triton" if request.param == "triton" else "cupy")
    return request.param


def test_a_captured_translate_sees_later_changes_to_the_pool(backend):
    pool = WindowPool(64, 64, 4, device="cuda", backend=backend)
    slots = torch.full((16,), -1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        window_slots = pool.translate(slots)
    slots.copy_(pool.alloc(16))
    pool.free_window(slots[:4])
    graph.replay()
    assert window_slots.tolist() == [0] * 4 + list(range(8, 20))


def test_captured_markers_follow_their_slots_and_count_from_zero_at_each_replay(backend):
    warm_up("cuda", backend=backend)
    buffers = [torch.zeros(8, 3, dtype=torch.float16, device="cuda") for _ in range(2)]
    filled, checked = torch.tensor([1, -1], device="cuda"), torch.tensor([1, 2, 5], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill_slots(buffers, filled, 7, backend=backend)
        mismatches = count_mismatches(buffers, checked, 7, backend=backend)
    graph.replay()
    assert mismatches.item() == 12
    filled.fill_(5)
    graph.replay()
    assert mismatches.item() == 6
    assert buffers[1][:, 0].tolist() == [0, 7, 0, 0, 0, 7, 0, 0]
