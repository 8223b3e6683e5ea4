"""The free queue on stand-in streams: what it reads on another stream than the scheduler's is kept alive for it."""

import pytest
import torch

from fusedpool import PagePool
from fusedpool.pools.free_queue import Target
from fusedpool.sglang.allocators.frees import SchedulerQueue
from tests.rig.fake_gpu import FakeGpu, TorchCalls

SCHEDULE, FORWARD = 7, 8


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu(monkeypatch, "cuda", "cpu")
    gpu.kept = []
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda tensor, stream: gpu.kept.append((id(tensor), stream.cuda_stream))
    )
    return gpu


@pytest.mark.parametrize("queued_on", [SCHEDULE, FORWARD])
@pytest.mark.parametrize("launched_on", [SCHEDULE, FORWARD])
def test_queued_slots_outlive_a_launch_on_another_stream(gpu, queued_on, launched_on):
    queue = SchedulerQueue(gpu.build(PagePool, 8, 4))
    slots = queue.pool.alloc(8)
    queue.tick()
    gpu.switch_stream(queued_on)
    queue.add_run(Target.FULL, slots, owned=True)
    gpu.switch_stream(launched_on)
    queue.flush()
    assert ((id(slots), launched_on) in gpu.kept) == (FORWARD in (queued_on, launched_on))
    assert ((launched_on, queued_on) in gpu.logged("wait")) == (queued_on != launched_on)
    assert gpu.logged("launch")[-1] == ("free_segments", 1, launched_on)


def test_a_tick_after_a_free_copies_nothing_back_and_never_waits(gpu):
    queue = SchedulerQueue(gpu.build(PagePool, 8, 4))
    slots = queue.pool.alloc(8)
    with TorchCalls() as seen:
        queue.add_run(Target.FULL, slots, owned=True)
        stamps = [queue.tick() for _ in range(40)]
    assert not queue.alarms.raised_before(stamps[-1])
    assert (seen.calls, gpu.logged("read"), gpu.logged("synchronize")) == ([], [], [])
