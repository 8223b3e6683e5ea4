import pytest
import torch

from fusedpool import KVLayout, StateLayout, UnifiedPool, count_mismatches, fill_slots
from tests.rig.targets import small_unified

KV = KVLayout(layers=3, heads=2, head_dim=8, value_dim=4, dtype=torch.bfloat16)  # 144 bytes a token
STATE = StateLayout(layers=2, parts={"conv": ((3, 5), torch.float16), "ssm": ((2, 9, 16), torch.float32)})  # 2,368


def test_memory_that_one_kind_frees_serves_the_others_at_once(rig):
    pool, table = rig.build(small_unified, 6, policy="eager"), rig.table()
    pool.pages.extend(table, [0], [0], [6])
    assert not pool.states.acquire([0])
    pool.pages.evict(table, [0], [0], [6])
    assert pool.states.acquire([0]) and pool.states.slots[0].tolist() == [4, 5, 6]
    pool.states.release([0])
    assert pool.pages.decode(table, [0], [7]).tolist() == [8]
    assert (pool.states.available(), pool.available(), pool.stats().host_syncs) == (1, 0, 0)
    pool.audit()


def test_demands_that_fit_alone_but_not_together_are_refused(rig):
    pool = rig.build(small_unified, 5)
    assert pool.fits(4) and pool.fits(0, state_slots=2) and pool.fits(4, window_tokens=2, state_slots=2)
    assert not pool.fits(4, state_slots=2)
    assert pool.pages.full.fits(6) and pool.pages.window.fits(6) and pool.pages.alloc(6) is None
    assert pool.pages.alloc(4) is not None and not pool.states.acquire([0])


@pytest.mark.parametrize("windowed", [False, True])
def test_with_zeroing_off_a_block_is_still_zeroed_when_it_changes_kind(rig, windowed):
    pool = rig.build(small_unified, 2, page_size=1100, windowed=windowed, zero_blocks=False)  # several pieces
    ssm = pool.state("ssm")
    pool.states.acquire([0])
    ssm[:, 1:] = float("nan")
    pool.states.free(pool.states.donate([0]))
    pool.states.release([0])
    pool.states.acquire([1])
    assert ssm[:, 1:].isnan().all()
    pool.states.release([1])
    slots = pool.pages.alloc(1)
    assert not pool.keys(0)[slots[0] : slots[0] + 1100].any()
    assert ssm.isnan().sum() == (0 if windowed else 2 * 4 * 1100)
    pool.values(0)[slots] = 1
    pool.pages.free(slots)
    pool.states.acquire([0])
    assert not (ssm == 1).any()


def test_a_block_of_another_kind_cannot_be_freed(rig):
    pool = rig.build(small_unified, 4, page_size=1)
    pool.states.acquire([0])
    slots = pool.pages.alloc(1)
    pool.pages.free(torch.cat([pool.states.slots[0], pool.pages.translate(slots)]))
    pool.states.free(slots)
    with pytest.raises(RuntimeError, match="page 1 was freed twice"):
        pool.settle()
    pool.audit()
    assert pool.states.available() == 0


def test_views_are_typed_and_never_overlap():
    window = KVLayout(layers=2, heads=1, head_dim=16, dtype=torch.float8_e4m3fn)
    pool = UnifiedPool(20_000, full=KV, window=window, state=STATE, max_requests=1, policy="eager")
    slots, num_slots = pool.pages.alloc(2 * pool.page_size), (pool.num_blocks + 1) * pool.page_size
    assert pool.states.acquire([0])
    assert (pool.values(2).shape, pool.values(2).dtype) == ((num_slots, 2, 4), torch.bfloat16)
    assert (pool.state("ssm").shape, pool.state("conv").dtype) == ((2, pool.num_blocks + 1, 2, 9, 16), torch.float16)
    views = [(view(layer), slots, 0) for view in (pool.keys, pool.values) for layer in range(3)]
    peers = pool.pages.translate(slots)
    views += [(view(layer, window=True), peers, 0) for view in (pool.keys, pool.values) for layer in range(2)]
    views += [(pool.state(name), pool.states.slots[0], 1) for name in ("conv", "ssm")]
    for marker, (view, where, dim) in enumerate(views, 1):
        fill_slots(view, where, marker, dim)
    assert [count_mismatches(view, where, k, dim) for k, (view, where, dim) in enumerate(views, 1)] == [0] * 12
    assert pool.buffer.any() and pool.buffer.nbytes <= 20_000
    pool.clear()
    assert not pool.buffer.any()


@pytest.mark.parametrize("multiple", [1, 16, 64])
def test_the_page_size_is_the_one_that_wastes_least(multiple):
    def build(**options):
        return UnifiedPool(1 << 17, full=KV, state=STATE, max_requests=1, policy="lazy", **options)

    pool = build(page_multiple=multiple)
    others = [sum(build(page_size=size).waste.values()) for size in range(multiple, 200, multiple)]
    assert pool.page_size % multiple == 0 and sum(pool.waste.values()) == min(others)
    assert pool.waste == pytest.approx(
        {"full": 1 - 144 * pool.page_size / pool.block_bytes, "state": 1 - 2 * (30 + 1152) / pool.block_bytes}
    )


def test_wrong_unified_arguments_are_named():
    options = {"full": KV, "state": STATE, "max_requests": 1}
    with pytest.raises(TypeError, match="policy"):
        UnifiedPool(1 << 16, **options)
    with pytest.raises(ValueError, match="one block and the padding block take 4896"):
        UnifiedPool(4895, **options, policy="lazy")
    pool = UnifiedPool(1 << 16, **options, policy="lazy")
    for call, message in [
        (lambda: pool.keys(3), "layer must be at most 2"),
        (lambda: pool.keys(0, window=True), "no window side"),
        (lambda: pool.fits(1, window_tokens=1), "no window side"),
        (lambda: pool.state("x"), "no part 'x', only 'conv', 'ssm'"),
        (lambda: KVLayout(layers=0, heads=1, head_dim=1, dtype=torch.half), "layers must be at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
