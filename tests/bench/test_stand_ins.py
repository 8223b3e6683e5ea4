"""Each stand-in leaves what SGLang's own kernel does, in Triton's interpreter."""

import pkgutil

import pytest
import torch

from fusedpool.bench.scheduler.clock import MEMORY, UNBILLED, Clock
from fusedpool.bench.scheduler.stand_ins import stand_in_for

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="these need SGLang, and Triton's interpreter")

PAGE = 4
PAGES = "kernels.ops.memory.virtual_slot"
PREFIX = torch.tensor([90, 91, 92])


def ints(*values):
    return torch.tensor(values)


def table():
    return torch.arange(64, dtype=torch.int32).view(4, 16)


def extend():
    return ints(0, 3, 4, 5), ints(6, 13, 8, 7), ints(-1, 10, 15, 20), ints(9, 7, 8, 12, 30, 31), ints(*[0] * 22), PAGE


def decode():
    return ints(5, 3, 9, 4), ints(11, 13, 19, 22), ints(9, 7), ints(0, 0, 0, 0), PAGE


def fused_decode():
    window = ints(3, 2), torch.arange(100, 200)
    return (
        ints(5, 3, 9, 4),
        None,
        ints(19, 17),
        ints(0, 0, 0, 0),
        PAGE,
        *window,
        ints(2, 0, 3, 1),
        table(),
        16,
        True,
        True,
    )


def write():
    pointers = torch.tensor([0, PREFIX.data_ptr(), 0, 0], dtype=torch.uint64)
    lens = ints(0, 3, 2, 1), ints(2, 5, 3, 4), ints(2, 2, 1, 3)
    return table(), ints(2, 0, 3, 1), pointers, *lens, torch.arange(70, 78), 16


def bind(given):
    pages, tables = ints(7, 2, 5, 1), torch.zeros(3, 16, dtype=torch.int64)
    return tables[0], ints(4, 9, 3, 6), pages, pages, tables[1], tables[2], 2, 1, given, 2


def assign():
    return ints(2, 0, 3, 1), table(), ints(0, 3, 2, 1), ints(2, 5, 3, 4), torch.arange(70, 78), 16, 4


def clear_window():
    outputs = ints(0, 0, 0), *torch.zeros(2, 3, dtype=torch.bool)
    return ints(8, 21, 0), torch.arange(32) * 3, *outputs, 3, 1, PAGE, False, 2, PAGE


def last_slots():
    return table(), ints(2, 0, 3), ints(5, 0, 16), ints(0, 0, 0), 3, 16, 2


def gather(has_fourth):
    buffers = [each for k in range(4) for each in (table() + k, torch.zeros_like(table()), 16)]
    return ints(2, 0, 3, 3), *buffers, has_fourth, 16


def page_tables():
    return ints(0, 3, -1, 1, 5, 2), ints(0, 3, 5, 1, -1, 4)


def translate():
    return ints(5, -1, 9, 99, 18), page_tables()[0], ints(*[7] * 8), 5, 7, 6, 1, 1, 1, 1, 1, PAGE, 1, 0, False, 2


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("kernels.ops.memory.allocator.alloc_extend_kernel", extend),
        ("kernels.ops.memory.allocator.alloc_decode_kernel", decode),
        ("kernels.ops.memory.allocator.alloc_decode_kernel", fused_decode),
        ("srt.mem_cache.allocation.write_req_to_token_pool_triton", write),
        ("kernels.ops.kvcache.zero_pages._bind_zero_pages_kernel", lambda: bind(True)),
        ("kernels.ops.kvcache.zero_pages._bind_zero_pages_kernel", lambda: bind(False)),
        ("srt.mem_cache.allocation.assign_req_to_token_pool", assign),
        ("kernels.ops.memory.allocator.get_and_clear_swa_pages_kernel", clear_window),
        ("kernels.ops.memory.common.get_last_loc_kernel", last_slots),
        (f"{PAGES}.bind_inplace_kernel", lambda: (ints(2, 1), ints(4, 2), *page_tables(), 2, 2)),
        (f"{PAGES}.free_unbind_inplace_kernel", lambda: (ints(4, 2, 1), *page_tables(), ints(0, 0, 0), 3, 2)),
        (f"{PAGES}.translate_token_ids_kernel", translate),
        ("kernels.ops.speculative.gather_spec_extras._gather_rows_kernel", lambda: gather(True)),
        ("kernels.ops.speculative.gather_spec_extras._gather_rows_kernel", lambda: gather(False)),
    ],
)
def test_a_stand_in_leaves_what_its_kernel_does(name, arguments):
    kernel, theirs, ours = pkgutil.resolve_name(f"sglang.{name}"), arguments(), arguments()
    kernel[(4,)](*theirs)
    stand_in_for(kernel)(*ours)
    theirs, ours, before = ([a.tolist() for a in args if torch.is_tensor(a)] for args in (theirs, ours, arguments()))
    assert ours == theirs != before


def test_a_kernels_launch_is_charged_and_its_body_is_billed_to_nobody(monkeypatch):
    from sglang.kernels.ops.memory.virtual_slot import expand_page_mapping_kernel
    from triton.runtime.jit import KernelInterface

    from fusedpool.bench.scheduler.gpu_host import Driver, launch_triton_kernels

    clock, launched, accounts = Clock(), [], []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda: accounts.append(clock.account))
    launch_triton_kernels(driver := Driver(clock, launched.append))
    for account in UNBILLED, MEMORY:  # The first is the model's.
        clock.switch(account)
        expand_page_mapping_kernel[(1,)]()
    assert (launched, driver.charged) == (["expand_page_mapping_kernel"], {"launches": 1})
    assert (accounts, clock.account) == ([UNBILLED, UNBILLED], MEMORY)
