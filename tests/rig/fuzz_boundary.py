"""`python -m tests.rig.fuzz_boundary LIBRARY`: throw wrong arguments at every call, on that native module."""

import importlib.util
import sys

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


class Sanitized:
    """Finds the native module at the given path."""

    def find_spec(self, name, *_):
        if name == "fusedpool.runtime._native":
            return importlib.util.spec_from_file_location(name, sys.argv[1])


sys.meta_path.insert(0, Sanitized())

import fusedpool  # noqa: E402
from fusedpool.pools.audit import audit_rings  # noqa: E402
from fusedpool.runtime import _native  # noqa: E402
from tests.rig.targets import small_unified  # noqa: E402

assert _native.__file__ == sys.argv[1]


def hollow():
    tensor = torch.zeros(4, 8, dtype=torch.int32)
    tensor.untyped_storage().resize_(0)
    return tensor


EDGES = [-(2**63), -(2**31) - 1, -1, 2**28, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]
small = st.integers(0, 8)
word = st.one_of(small, small, st.integers(0, 70), st.sampled_from(EDGES))
junk = st.sampled_from(
    [None, 1.5, "ab", b"\1\2", 2**64, True, {1}, {1: 2}, [[1]], [None], object(), range(2**62), np.int8(1)]
)
odd_tensors = st.sampled_from(
    [
        *(
            torch.ones(2, dtype=dtype)
            for dtype in (torch.bool, torch.uint8, torch.int16, torch.float32, torch.bfloat16)
        ),
        *(torch.tensor(3), torch.ones(2, 2, 2, dtype=torch.int64), torch.zeros(0, 5, dtype=torch.int32)),
        *(torch.ones(2, dtype=torch.int64, device="meta"), torch.ones(2, dtype=torch.int64).to_sparse()),
        *(torch.ones(2, requires_grad=True), np.ones((2, 2), int), np.array(["a"]), np.zeros(2, "M8[s]")),
    ]
) | st.builds(hollow)
int_type = st.sampled_from([torch.int32, torch.int64])
VIEWS = [lambda t: t, lambda t: t.repeat_interleave(2)[1::2], lambda t: t[:1].expand(len(t))]


def vectors(values):
    return st.builds(
        lambda v, dtype, view: view(torch.tensor(v, dtype=torch.int64).to(dtype)),
        values,
        int_type,
        st.sampled_from(VIEWS),
    )


def mostly(sound):
    """Sound often enough that calls get past the checks and into the kernels."""
    return st.integers(0, 11).flatmap(lambda roll: sound if roll else junk | odd_tensors | word)


@st.composite
def calls(draw):
    count = draw(st.integers(0, 4))
    sized = lambda values, **options: st.lists(values, min_size=count, max_size=count, **options)  # noqa: E731
    anything = sized(word) | st.lists(word, max_size=5)
    host = lambda sound: mostly(st.one_of(sound, sound, sound.map(np.array), anything, vectors(anything)))  # noqa: E731
    rows, low, high = (
        host(sized(st.integers(0, 3), unique=True)),
        host(sized(st.integers(0, 4))),
        host(sized(st.integers(4, 8))),
    )
    slots = mostly(
        vectors(sized(word) | st.lists(word, max_size=80) | st.integers(0, 70).map(lambda n: list(range(n))))
    )
    cells = vectors(st.lists(word, min_size=32, max_size=32)).map(lambda t: t.int().reshape(4, 8))
    table = mostly(cells | cells.map(lambda t: t.reshape(8, 4).T) | cells.map(lambda t: t[:1].expand(4, 8)))
    ranges = st.tuples(rows, low, high)
    buffers = mostly(st.lists(mostly(cells | cells.map(lambda t: t.T[::2].half())), max_size=3))
    marker = {"buffers": buffers, "slots": slots, "marker": mostly(word | slots), "dim": mostly(st.integers(-2, 2))}
    bounds, lens = {"starts": low, "ends": high}, {"old_lens": low, "new_lens": high}
    verbs = {
        "pages.extend": {"table": table, "rows": rows, **lens},
        "pages.decode": {"table": table, "rows": rows, "new_lens": high},
        "pages.append": {"last_slots": slots, **lens},
        "pages.step": {
            "table": table,
            "rows": rows,
            "new_lens": high,
            "release": mostly(ranges),
            "evict": mostly(ranges),
        },
        "pages.alloc": {"num_tokens": mostly(word)},
        "pages.resize": {"full_pages": mostly(word), "window_pages": mostly(word)},
        "pages.remap": {"slots": slots, "window_slots": slots},
        "states.alloc": {"num_slots": mostly(word)},
        "states.free": {"slots": slots, "counted": st.booleans()},
        **{f"pages.{verb}": {"table": table, "rows": rows, **bounds} for verb in ("release", "evict")},
        **{f"pages.{verb}_segments": {"tensors": mostly(st.lists(slots, max_size=3))} for verb in ("free", "evict")},
        **{f"pages.{verb}": {"slots": slots} for verb in ("free", "free_window", "translate")},
        **{f"states.{verb}": {"rows": rows} for verb in ("acquire", "track", "commit", "donate", "release", "held")},
        **{f"module.{verb}": marker for verb in ("fill_slots", "count_mismatches")},
    }
    verb = draw(st.sampled_from(sorted(verbs)))
    arguments = {name: draw(strategy) for name, strategy in verbs[verb].items()}
    for name in ("rows", "starts", "ends", "old_lens", "new_lens"):
        if name in arguments and verb != "pages.step" and not draw(st.integers(0, 3)):
            arguments[f"{name}_device"] = draw(mostly(vectors(sized(word))))
    if "rows_device" in arguments and draw(st.booleans()):
        arguments["rows"] = None
    return verb, arguments


outcomes = {"done": 0, "refused": 0}


@settings(max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([1, 3, 4]), st.booleans(), st.data())
def fuzz(page_size, unified, data):
    if unified:
        whole = small_unified(90, page_size)
        pools = {"pages": whole.pages, "states": whole.states}
    else:
        pools = {"pages": fusedpool.WindowPool(70, 66, page_size), "states": fusedpool.StatePool(9, 4, policy="lazy")}
    pools["pages"].alloc(40)
    for _ in range(8):
        verb, arguments = data.draw(calls())
        owner, method = verb.split(".")
        try:
            getattr(pools.get(owner, fusedpool), method)(**arguments)
            outcomes["done"] += 1
        except (TypeError, ValueError):
            outcomes["refused"] += 1
    for pool in pools.values():
        audit_rings(pool._core.state)


fuzz()
print(outcomes["done"], outcomes["refused"])
