import contextlib
import itertools
import sys
import threading
from pathlib import Path

import pytest
import torch

import fusedpool
from fusedpool import PagePool, WindowPool
from fusedpool.pools import kv
from fusedpool.pools.selfcheck import device_state
from tests.rig.targets import CPU, Target, params, small_unified

PACKAGE = Path(fusedpool.__file__).parent
HOST_CODE = (str(PACKAGE / "pools"), str(PACKAGE / "runtime"), str(PACKAGE / "profiles"))
SPREAD = [Target("fibers", 3, 4)]

# Each runs on what `Busy` holds.
CALLS = {
    "alloc": lambda b: b.pages.alloc(5),
    "extend": lambda b: b.pages.extend(b.table, [1, 2], [3, 0], [6, 3]),
    "append": lambda b: b.pages.append(b.table[1, 2:3], [3], [7]),
    "decode": lambda b: b.pages.decode(b.table, [0, 1], [7, 4]),
    "step": lambda b: b.pages.step(b.table, [0], [7], release=([1], [0], [3]), evict=([0], [0], [2])),
    "release": lambda b: b.pages.release(b.table, [0, 1], [0, 0], [6, 3], evicted=[0, 0]),
    "evict": lambda b: b.pages.evict(b.table, [0, 1], [0, 0], [6, 2]),
    "free": lambda b: b.pages.free(b.table[0, :6].flip(0)),
    "free_window": lambda b: b.pages.free_window(b.table[0, :6]),
    "free_segments": lambda b: b.pages.free_segments([b.table[0, :6], b.table[1, :3]], peers_live=True),
    "evict_segments": lambda b: b.pages.evict_segments([b.table[0, :6], b.table[1, :3]]),
    "remap": lambda b: b.pages.remap(b.table[0, :6], b.table[3, :6]),
    "acquire": lambda b: b.states.acquire([2, 3]),
    "track": lambda b: b.states.track([1]),
    "commit": lambda b: b.states.commit([0]),
    "donate": lambda b: b.states.donate([1]),
    "release_states": lambda b: b.states.release([0, 1]),
    "alloc_states": lambda b: b.states.alloc(2),
    "free_states": lambda b: b.states.free(b.cached, counted=True),
    "tick": lambda b: b.pool.tick(),
    "settle": lambda b: b.pool.settle(),
    "clear": lambda b: b.pool.clear(),
}


class Busy:
    """A unified pool that holds something of every kind, with reads in flight."""

    def __init__(self, rig):
        self.pool, self.table = rig.build(small_unified, 24), rig.table(4, 8)
        self.pages, self.states = self.pool.pages, self.pool.states

    def refill(self):
        self.pool.clear()
        self.pages.extend(self.table.zero_(), [0, 1], [0, 0], [6, 3])
        self.states.acquire([0, 1])
        self.states.track([0])
        self.cached = self.states.alloc(2)
        self.states.free(self.states.alloc(1))
        self.pool.tick()
        self.pool.tick()

    def state(self):
        return device_state(self.pool), self.table.tolist(), self.states._notes.tolist()


def interrupt_at(point, work):
    """Raise KeyboardInterrupt at the nth call, line or return of the host code in `work`. False if it has fewer."""
    points = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(HOST_CODE):
            return None
        # Not in `pool_call` itself: a trace function can raise as its `with` ends, where no signal is delivered.
        if frame.f_code.co_name != "call" and event != "exception" and next(points) == point:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def states_after_each_interrupt(busy, call):
    """The pool must be sound after each, with a count that is no higher than the truth."""
    for point in itertools.count():
        busy.refill()
        if not interrupt_at(point, lambda: call(busy)):
            return
        available = busy.states.available()
        busy.pool.audit()
        assert available <= busy.states.available(), point
        yield busy.state()


def states_after(busy, *calls):
    for call in calls:
        busy.refill()
        call(busy)
        yield busy.state()


def kinds_among(states, allowed):
    return {allowed.index(state) if state in allowed else "half done" for state in states}


def nothing(busy):
    pass


@pytest.mark.parametrize("rig", params([CPU, *SPREAD]), indirect=True)
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_point_leaves_a_call_done_or_not_begun(rig, name):
    busy = Busy(rig)
    allowed = list(states_after(busy, nothing, CALLS[name]))
    assert kinds_among(states_after_each_interrupt(busy, CALLS[name]), allowed) == kinds_among(allowed, allowed)


@pytest.mark.parametrize("rig", params(SPREAD), indirect=True)
def test_ctrl_c_stops_a_step_of_several_launches_only_between_its_parts(rig, monkeypatch):
    monkeypatch.setattr(kv, "MOST_FREED_IN_A_STEP", 0)

    def release(busy):
        busy.pages.release(busy.table, [1], [0], [3])

    def evict(busy):
        release(busy)
        busy.pages.evict(busy.table, [0], [0], [2])

    busy = Busy(rig)
    allowed = list(states_after(busy, nothing, release, evict, CALLS["step"]))
    assert kinds_among(states_after_each_interrupt(busy, CALLS["step"]), allowed) == {0, 1, 2, 3}


def test_ctrl_c_at_any_point_leaves_a_resize_done_or_not_begun():
    pool, seen = WindowPool(6, 5, 2), set()
    for point in itertools.count():
        pool.resize(6, 5)
        pool.alloc(4)
        if not interrupt_at(point, lambda: pool.resize(3, 2)):
            break
        seen.add(tuple((ring.capacity, ring.available) for ring in pool.stats().rings))
        pool.audit()
    assert seen == {((6, 4), (5, 3)), ((3, 3), (2, 2))}


def test_ctrl_c_pressed_again_does_not_stop_the_recovery():
    class Impatient(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if next(calls) in (3, 6, 7):
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    pool, calls = WindowPool(4, 4, 2), itertools.count()
    pool.alloc(4)
    with pytest.raises(KeyboardInterrupt), Impatient():
        pool.clear()
    assert pool.available() == 8
    pool.audit()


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
@pytest.mark.slow
def test_a_pool_can_be_called_from_compiled_code():
    pool = PagePool(4, 1)
    assert torch.compile(lambda zero: zero + pool.alloc(1), backend="eager")(torch.zeros(1)).tolist() == [1]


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
