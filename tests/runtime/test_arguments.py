import subprocess
import sys

import numpy as np
import pytest
import torch

from fusedpool import BackendError, PagePool, WindowPool, fill_slots
from tests.rig.twins import snapshot

TABLE = torch.zeros(4, 16, dtype=torch.int32)
ONE = torch.tensor([1])


class Subclass(torch.Tensor):
    """The native module reads only plain tensors itself."""


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        torch.tensor,
        lambda values: np.array(values, np.uint8),
        lambda values: np.array(values[::-1], np.int16)[::-1],
        lambda values: torch.tensor(values, dtype=torch.int32).repeat_interleave(2)[::2],
        lambda values: [np.int32(value) for value in values],
        lambda values: np.array(values[::-1], np.int32)[::-1],
        lambda values: np.array([(0, value) for value in values], [("pad", "i1"), ("value", "i8")])["value"],
        lambda values: torch.tensor(values, dtype=torch.int16),
        lambda values: torch.tensor(values).as_subclass(Subclass),
        lambda values: list(torch.tensor(values)),
        lambda values: range(values[0], values[1] + 1, values[1] - values[0]),
    ],
)
def test_host_sequences_come_in_many_forms(form):
    pool, table = PagePool(8, 4), TABLE.clone()
    assert pool.extend(table, form([1, 3]), form([0, 4]), form([2, 5])).tolist() == [4, 5, 8]
    assert table[3, 4] == 8


@pytest.mark.parametrize(
    ("verb", "args", "error", "message"),
    [
        ("extend", (TABLE, [4], [0], [1]), ValueError, r"rows\[0\] is 4, but there are 4 rows"),
        ("release", (TABLE, [0, -1], [0, 0], [1, 1]), ValueError, r"rows\[1\] is -1"),
        ("extend", (TABLE, [1, 2, 1], [0] * 3, [1] * 3), ValueError, "row 1 is named twice"),
        ("decode", (TABLE, [1, 1], [1, 2]), ValueError, "row 1 is named twice"),
        ("decode", (TABLE, [1], [0]), ValueError, r"new_lens\[0\] is 0, but must be at least 1"),
        ("decode", (TABLE, [1], [17]), ValueError, "past the table's width of 16"),
        ("extend", (TABLE, [0], [3], [2]), ValueError, r"old_lens\[0\] is 3, past new_lens\[0\], which is 2"),
        ("evict", (TABLE, [0], [-4], [4]), ValueError, r"starts\[0\] is -4"),
        ("evict", (TABLE, [0, 1], [0, 0], np.array([4, 2**32 + 4])), ValueError, r"ends\[1\] is 4294967300, past"),
        ("evict", (TABLE, [0, 1], [0, 0], [17, -5]), ValueError, r"ends\[0\] is 17, past"),
        ("evict", (TABLE, torch.tensor([-7, 2**40]), [0, 0], [4, 4]), ValueError, r"rows\[0\] is -7"),
        ("evict", (TABLE, [0], [0], [2**70]), ValueError, r"ends\[0\] must be at most"),
        ("evict", (TABLE, [0, 1], [0], [4, 4]), ValueError, "starts has 1 entries, but rows has 2"),
        ("decode", (TABLE, [0], [1.0]), TypeError, r"new_lens\[0\] must be an integer, not float"),
        ("decode", (TABLE, [True], [1]), TypeError, "not bool"),
        ("decode", (TABLE, [0], np.ones(1)), TypeError, "new_lens must hold native integers"),
        ("decode", (TABLE, [0], np.ones(1, ">i4")), TypeError, "new_lens must hold native integers"),
        ("decode", (TABLE, [0], np.ones(1, "m8[ns]")), TypeError, "new_lens must hold native integers"),
        ("decode", (TABLE, [0], np.int64(1)), ValueError, "one dimension, not 0"),
        ("decode", (TABLE, None, [1]), TypeError, "rows must be a list, numpy array or CPU tensor, not NoneType"),
        ("decode", (TABLE, [0], ONE[None]), ValueError, "one dimension, not 2"),
        ("decode", (TABLE, [0], ONE.to("meta")), TypeError, "new_lens must be an integer tensor on the host"),
        ("decode", (TABLE, 0, [1]), TypeError, "rows must be a list, numpy array or CPU tensor, not int"),
        ("decode", (TABLE, range(2**40), [1]), ValueError, "the limit is 16777216"),
        ("decode", (TABLE.long(), [0], [1]), TypeError, "table must be int32, not torch.int64"),
        ("decode", (TABLE[0], [0], [1]), ValueError, r"table must be \[max_requests, max_len\]"),
        ("decode", (TABLE.to("meta"), [0], [1]), ValueError, "table must be on cpu, not on meta"),
        ("decode", (TABLE.numpy(), [0], [1]), TypeError, "table must be a tensor, not ndarray"),
        ("free", (ONE.float(),), TypeError, "slots must be int32 or int64"),
        ("free", ([4],), TypeError, "slots must be a tensor, not list"),
        ("free", (ONE.to_sparse(),), TypeError, "dense"),
        ("free", (ONE.expand(2**28),), ValueError, "the limit is"),
        ("free_segments", ([ONE * 4, ONE.short()],), TypeError, "each segment must be int32 or int64"),
        ("free_segments", (ONE * 4,), TypeError, "a list of tensors"),
        ("evict_segments", ([ONE * 4, ONE.short()],), TypeError, "each segment must be int32 or int64"),
        ("evict_segments", (ONE * 4,), TypeError, "a list of tensors"),
        ("resize", (4, 9), ValueError, "window_pages must be at most 8, not 9"),
        ("resize", (0, 4), ValueError, "full_pages must be at least 1"),
        ("resize", (4, 4.0), TypeError, "window_pages must be an integer"),
        ("remap", (ONE, ONE.repeat(2)), ValueError, "window_slots has 2 entries, but slots has 1"),
        ("alloc", (-1,), ValueError, "num_tokens must be at least 0"),
        ("fits", (1.5,), TypeError, "n must be an integer"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_changes(verb, args, error, message):
    pool = WindowPool(8, 8, 4)
    pool.alloc(8)
    before = snapshot(pool)
    with pytest.raises(error, match=message):
        getattr(pool, verb)(*args)
    assert snapshot(pool) == before
    assert not TABLE.any()


@pytest.mark.parametrize("max_rows", [700, 100_000])
def test_a_repeated_row_is_found_in_a_table_of_any_size(max_rows):
    rows, table = np.random.default_rng(0).permutation(max_rows)[:600], TABLE[:1].clone().expand(max_rows, 16)
    assert len(PagePool(600, 1).decode(table, rows, [1] * 600)) == 600
    rows[590] = rows[3]
    with pytest.raises(ValueError, match=f"row {rows[3]} is named twice"):
        PagePool(600, 1).decode(table, rows, [1] * 600)


def test_tensors_that_the_native_module_cannot_read_give_the_same_results():
    def history(kind):
        pool, table = WindowPool(16, 16, 2), torch.zeros(8, 4, dtype=torch.int32).T.as_subclass(kind)
        ends = torch.tensor([7, 0, 5], dtype=torch.int32).as_subclass(kind)[::2]
        slots = pool.extend(table, [3, 1], [0, 0], [7, 5], new_lens_device=ends).as_subclass(kind)
        pool.evict(table, [3, 1], [4, 2], [7, 5], ends_device=ends)
        pool.free_segments([slots[9:], slots[:0], table[3, :3]])
        pool.step(table, [1], [1], release=([3], [4], [7]))
        return snapshot(pool), table.tolist(), pool.full.available()

    assert history(Subclass) == history(torch.Tensor)
    assert history(Subclass)[2] == 28


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16])
def test_a_tensor_with_no_memory_behind_it_is_refused(dtype):
    whole, pool = torch.zeros(16, dtype=dtype), PagePool(8, 4)
    hollow, table = whole[:1], whole[:4].view(2, 2)
    whole.untyped_storage().resize_(0)
    for call in (
        lambda: pool.free(hollow),
        lambda: pool.free_segments([hollow]),
        lambda: pool.decode(TABLE.clone(), hollow, [1]),
        lambda: pool.decode(TABLE.clone(), [0], [1], rows_device=hollow),
        lambda: pool.decode(table, [0], [1]),
        lambda: fill_slots(hollow, ONE - 1, 1),
        lambda: torch.func.functionalize(pool.free)(torch.arange(9)),
        lambda: torch.vmap(pool.free)(torch.ones(2, 2, dtype=torch.int64)),
    ):
        with pytest.raises(ValueError, match="has no memory behind it"):
            call()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.complex64])
def test_a_number_as_marker_is_converted_to_a_buffers_type_of_any_width(dtype):
    buffer = torch.zeros(3, dtype=dtype)
    fill_slots(buffer, ONE, -2)
    assert buffer.tolist() == torch.tensor([0, -2, 0]).to(dtype).tolist()


def test_a_device_copy_must_match_its_host_copy_in_shape():
    with pytest.raises(ValueError, match=r"ends_device must have shape \[2\]"):
        PagePool(8, 4).release(TABLE, [0, 1], [0, 0], [4, 4], ends_device=ONE)


def test_a_list_that_shrinks_while_it_is_read_is_read_as_it_was():
    class Shrinker:
        def __index__(self):
            rows.clear()
            return 0

    rows = [Shrinker(), 1, 2]
    assert PagePool(8, 4).decode(TABLE.clone(), rows, [1, 1, 1]).tolist() == [4, 8, 12]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_pages": 0}, ValueError, "num_pages must be at least 1"),
        ({"page_size": 0}, ValueError, "page_size must be at least 1"),
        ({"num_pages": 2**27}, ValueError, "an int32 table cannot hold"),
        ({"device": "gpu"}, ValueError, "'gpu' is not a device"),
        ({"device": "mps"}, ValueError, "not on 'mps'"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"backend": "fast"}, BackendError, "there is no back end 'fast'; choose from auto"),
        ({"backend": "cuda"}, BackendError, "cannot run on cpu: it needs an NVIDIA GPU"),
        ({"backend": "hip"}, BackendError, "it needs an AMD GPU"),
        ({"backend": "triton"}, BackendError, "TRITON_INTERPRET=1|not installed"),
    ],
)
def test_a_pool_that_cannot_be_built_says_why(options, error, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(error, match=message):
        PagePool(**{"num_pages": 4} | options)


def test_a_cpu_pool_imports_nothing_heavy():
    heavy = "{'triton', 'cupy', 'sglang', 'matplotlib', 'typer', 'rich'}"
    code = f"import sys, fusedpool; fusedpool.PagePool(4).alloc(1); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
