import pytest

from fusedpool import PoolFault, WindowPool
from fusedpool.kernels import layout

FULL, WINDOW = (layout.held_status(kind) for kind in (layout.Kind.FULL, layout.Kind.WINDOW))


@pytest.mark.parametrize(
    ("buffer", "index", "value", "problem"),
    [
        ("ids", 3, 3, "id 3 is in the full ring twice"),
        ("ids", 3, 0, "id 0 is in the full ring but not in the pool"),
        ("ids", 3, 1, "full id 1 is both free and held"),
        ("status", 2, 1, "full id 2 is lost"),
        ("status", 2, FULL - 5, "full id 2 has a broken status"),
        ("status", 0, FULL, "the padding, is held"),
        ("control", 3, 9, "the window ring of 4 counts 7 free"),
        ("control", layout.word_of(layout.Control.pending_low), 1, "half done"),
        ("mapping", -1, 0, "ends in 0"),
        ("mapping", 6, 6, "page 3 is mapped but not held"),
        ("mapping", 3, 5, "the slots of page 1 do not map to one window page"),
        ("mapping", 4, 6, "page 2 maps to a window page that is not held"),
        ("mapping", 4, 2, "window page 1 is the peer of two pages"),
        ("mapping", 4, 0, "window page 2 is held, but no page maps to it"),
    ],
)
def test_audit_names_what_is_broken(buffer, index, value, problem):
    pool = WindowPool(4, 4, 2)
    pool.alloc(3)
    pool.audit()
    state = pool._core.state
    getattr(state.rings[0] if buffer in ("ids", "status") else state, buffer)[index] = value
    with pytest.raises(PoolFault, match=problem) as raised:
        pool.audit()
    assert (raised.value.kind, raised.value.operation) == ("corrupt", "audit")
