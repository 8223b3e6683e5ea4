import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import weakref

import pytest
import torch
from fusedpool.kernels.interrupts import uninterrupted

from fusedpool import PagePool
from tests.rig.fake_gpu import FakeGpu
from tests.rig.targets import small_unified


def interrupt_at(line, work):
    """Send a real SIGINT before the given line of the package's code that `work` runs. False if it ran fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "fusedpool" + os.sep not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.fixture(autouse=True)
def default_sigint():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_at_any_line_leaves_a_pool_that_passes_audit():
    def work():
        pages.extend(table, [0, 1], [0, 0], [5, 2])
        states.acquire([0, 1])
        states.track([0])
        states.commit([0])
        states.free(states.donate([1]))
        pages.step(table, [0], [6], release=([1], [0], [2]), evict=([0], [0], [2]))
        pool.tick()
        states.release([0])
        pool.clear()

    for line in itertools.count():
        pool, table = small_unified(20), torch.zeros(4, 8, dtype=torch.int32)
        pages, states = pool.pages, pool.states
        if not interrupt_at(line, work):
            break
        available = states.available()
        pool.audit()
        assert available <= states.available()
    assert line > 300


def test_ctrl_c_never_splits_a_spread_operation(monkeypatch):
    gpu = FakeGpu(monkeypatch, "cuda", "meta")
    pool, slots = gpu.build(PagePool, 8, 1), torch.zeros(9000, dtype=torch.int64, device="meta")
    monkeypatch.setattr(pool._core, "recover", lambda: None)
    seen = set()
    for line in itertools.count():
        gpu.log.clear()
        if not interrupt_at(line, lambda: pool.free(slots)):
            break
        seen.add(len(gpu.logged("launch")))
    assert seen == {0, 3}


def test_a_held_interrupt_is_still_delivered():
    finished = False
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        finished = True
    assert finished and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_inside_a_torch_function_mode_is_never_swallowed():
    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if next(calls) == nth:
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    table, rows, slots = torch.zeros(2, 4, dtype=torch.int32), torch.tensor([1], dtype=torch.int16), torch.tensor([1])
    for nth in itertools.count():
        pool, calls = PagePool(4, 1), itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            with Interrupting():
                pool.decode(table, rows, [1], new_lens_device=slots)
                pool.free_segments([slots])
            assert next(calls) <= nth
            break
    assert nth > 1


def test_a_call_that_fails_lets_other_threads_in():
    pool, taken = PagePool(4, 1), []
    with pytest.raises(ValueError):
        pool.alloc(-1)
    thread = threading.Thread(target=lambda: taken.extend(pool.alloc(1).tolist()), daemon=True)
    thread.start()
    thread.join(30)
    assert taken == [1]


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_guarded_call_still_looks_like_its_method():
    pool = PagePool(4, 1)
    assert list(inspect.signature(pool.alloc).parameters) == ["num_tokens"]
    assert (PagePool.alloc.__name__, pool.alloc.__doc__[:12]) == ("alloc", "`num_tokens`")
    assert PagePool.alloc(pool, num_tokens=2).tolist() == [1, 2]
    assert weakref.WeakMethod(pool.alloc)()(1).tolist() == [3]
    assert torch.compile(lambda zero: zero + pool.alloc(1), backend="eager")(torch.zeros(1)).tolist() == [4]
    with pytest.raises(TypeError, match="must be called on a pool"):
        PagePool.alloc(num_tokens=2)


def test_threads_that_share_a_pool_never_share_a_page():
    pool, owners, problems = PagePool(12, 1), {}, []

    def work(name):
        try:
            for _ in range(3000):
                if (slots := pool.alloc(5)) is not None:
                    assert all(slot and owners.setdefault(slot, name) == name for slot in slots.tolist())
                    for slot in slots.tolist():
                        del owners[slot]
                    pool.free_segments([slots])
                pool.tick()
        except Exception as problem:
            problems.append(problem)

    threads = [threading.Thread(target=work, args=(name,)) for name in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert (problems, pool.available()) == ([], 12)
    pool.audit()
