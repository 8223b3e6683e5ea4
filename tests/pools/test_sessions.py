import pytest
import torch

from fusedpool import Balance, Holding, PoolFault, Sessions, StatePool, WindowPool
from tests.pools.marks import on_quick_rigs
from tests.rig.fake_gpu import TorchCalls
from tests.rig.targets import small_unified


def open_sessions(pages, states, table, count, length=5):
    sessions, rows = Sessions(table, pages, states), list(range(count))
    assert pages.extend(table, rows, [0] * count, [length] * count) is not None and states.acquire(rows)
    for row in rows:
        sessions.park(f"s{row}", Holding(row=row, length=length, evicted=0), now=row)
    return sessions


@pytest.fixture
def small():
    pages, states, table = WindowPool(20, 20, 2), StatePool(9, 4, policy="lazy"), torch.zeros(4, 16, dtype=torch.int32)
    return pages, states, table, open_sessions(pages, states, table, 3)


@on_quick_rigs
@pytest.mark.parametrize("memory", ["static", "pair", "triple"])
def test_lazy_sessions_balance_at_every_point_of_the_cycle(rig, memory):
    if memory == "static":
        pages, states = rig.windows(100, 100, 4), rig.states(100, 32, policy="lazy")
    else:
        unified = rig.build(small_unified, 250, 4, windowed=memory == "triple", max_requests=32)
        pages, states = unified.pages, unified.states
    table, rows = rig.table(32), list(range(32))
    cycle = [states.track, states.commit] * 2
    for point, slots_each in enumerate([2, 3, 2, 3, 2]):
        sessions = open_sessions(pages, states, table, 32)
        for verb in cycle[:point]:
            verb(rows)
        balances = sessions.check_leaks()
        assert (balances["state"].sessions, balances["full"].sessions) == (32 * slots_each, 64)
        assert states.held(rows) == 32 * slots_each and states.available() == balances["state"].free
        assert len(sessions.close(list(sessions.idle()))) == 32
        assert all(balance.free == balance.capacity for balance in sessions.check_leaks().values())
        assert states.available() == states.num_slots
    states.audit()


@on_quick_rigs
def test_idle_sessions_raise_no_leak_alarm(rig):
    pages, states, table = rig.pages(4, 4), rig.states(9, 1, policy="eager"), rig.table()
    for _ in range(4):
        sessions = open_sessions(pages, states, table, 1)
        assert sessions.check_leaks()["state"] == Balance(
            capacity=9, free=6, cached=0, running=0, sessions=3, other_kinds=0
        )
        assert sessions.close(["s0"]) == [Holding(row=0, length=5, evicted=0)]
        assert sessions.close(["s0"]) == []
    assert states.available() == sessions.check_leaks()["state"].free == 9


@pytest.mark.parametrize("ending", ["close", "abort", "expire"])
def test_any_ending_frees_exactly_what_is_held_in_one_launch_per_pool(small, ending):
    pages, states, table, sessions = small
    sessions.resume("s0")
    pages.extend(table, [0], [5], [9])
    pages.evict(table, [0], [0], [5])
    cached = table[0, :2].clone()
    grown = Holding(row=0, length=9, start=2, evicted=5)
    if ending != "abort":
        sessions.park("s0", grown, now=1.5)
    before = pages.stats().launches + states.stats().launches
    if ending == "close":
        sessions.close(["s0", "s1", "s0", "unknown"])
    elif ending == "abort":
        sessions.abort({"s0": grown, "s1": sessions.resume("s1")})
    else:
        assert set(sessions.expire(before=2)) == {"s0", "s1"}
    assert pages.stats().launches + states.stats().launches == before + 2
    assert (pages.full.available(), pages.window.available(), states.available()) == (32, 34, 7)
    assert (list(sessions.idle()), len(sessions), "s0" in sessions) == (["s2"], 1, False)
    assert sessions.check_leaks(cached_slots=[cached])["full"].cached == 1


def test_the_leak_check_counts_every_owner_with_one_read(small):
    pages, states, _, sessions = small
    running, donated = sessions.resume("s1"), states.donate([2, 3])
    with TorchCalls() as torch_calls:
        balances = sessions.check_leaks(running=[running], cached_states=[donated], cached_slots=[pages.alloc(3)])
    assert balances["state"] == Balance(capacity=9, free=3, cached=1, running=2, sessions=3, other_kinds=0)
    assert balances["window"] == Balance(capacity=20, free=9, cached=2, running=3, sessions=6, other_kinds=0)
    assert pages.stats().host_syncs + states.stats().host_syncs == 1
    assert not {"_local_scalar_dense", "nonzero", "_unique2"} & set(torch_calls.calls)


@pytest.mark.parametrize(
    ("fault", "page", "message"),
    [
        (
            lambda pages, states, table: states.donate([2, 1]),
            4,
            "the state pool is off by -2: 3 free + 0 cached + 0 running + 4 session-held against a capacity of 9, "
            "2 held by no owner (ids 4 6)",
        ),
        (lambda pages, states, table: pages.free(table[1, :1]), 4, "+1: 12 free"),
        (lambda pages, states, table: pages.window.alloc(1), 10, "the window pool is off by -1"),
        (lambda pages, states, table: table[2, :2].copy_(table[0, :2]), 7, "(ids 7), 1 claimed twice (ids 1)"),
    ],
)
def test_a_mismatch_names_the_pool_the_amount_and_the_ids(small, fault, page, message):
    fault(*small[:3])
    with pytest.raises(PoolFault) as raised:
        small[3].check_leaks()
    assert (raised.value.kind, raised.value.page) == ("leak", page)
    assert message in str(raised.value)


def test_a_session_with_no_eviction_point_never_overcounts_its_peers(small):
    pages, _, table, sessions = small
    sessions.park("s0", Holding(row=0, length=5))
    pages.evict(table, [0], [0], [4])
    sessions.close(["s0", "s1"])
    assert (pages.window.available(), pages.window.fits(34), pages.window.fits(35)) == (26, True, False)


def test_a_wrong_session_call_changes_nothing(small):
    *_, sessions = small
    running = sessions.resume("s1")
    for call, message in [
        (lambda: sessions.close(["s0", "s1"]), "session 's1' is running"),
        (lambda: sessions.resume("s1"), "running already"),
        (lambda: sessions.resume("new"), "not open"),
        (lambda: sessions.park("new", running), "row 1 belongs to session 's1'"),
        (lambda: sessions.park("s1", Holding(row=3, length=0)), "holds row 1, not row 3"),
        (lambda: sessions.park("s1", Holding(row=1, length=17)), "length must be at most 16"),
        (lambda: sessions.abort(dict.fromkeys("ab", Holding(row=3, length=0))), "the same row"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="a list of keys"):
        sessions.close("s0")
    assert sessions.check_leaks(running=[running])["state"].free == 3
