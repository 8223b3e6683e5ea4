"""Each stand-in leaves what SGLang's own kernel does, in Triton's interpreter."""

import pkgutil

import pytest
import torch

from fusedpool.bench.scheduler.clock import ASIDE, MEMORY, Clock
from fusedpool.bench.scheduler.stand_ins import stand_in_for

pytestmark = pytest.mark.sglang
pytest.importorskip("sgl_cpu_shim", reason="these need SGLang, and Triton's interpreter")

PAGE = 4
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


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("kernels.ops.memory.allocator.alloc_extend_kernel", extend),
        ("kernels.ops.memory.allocator.alloc_decode_kernel", decode),
        ("kernels.ops.memory.allocator.alloc_decode_kernel", fused_decode),
        ("srt.mem_cache.allocation.write_req_to_token_pool_triton", write),
        ("kernels.ops.kvcache.zero_pages._bind_zero_pages_kernel", lambda: bind(True)),
        ("kernels.ops.kvcache.zero_pages._bind_zero_pages_kernel", lambda: bind(False)),
    ],
)
def test_a_stand_in_leaves_what_its_kernel_does(name, arguments):
    kernel, theirs, ours = pkgutil.resolve_name(f"sglang.{name}"), arguments(), arguments()
    kernel[(4,)](*theirs)
    stand_in_for(kernel)(*ours)
    theirs, ours, before = ([a.tolist() for a in args if torch.is_tensor(a)] for args in (theirs, ours, arguments()))
    assert ours == theirs != before


def test_an_interpreted_kernel_is_counted_and_billed_to_nobody(monkeypatch):
    from sglang.srt.mem_cache import allocation
    from triton.runtime.jit import KernelInterface

    from fusedpool.bench.scheduler.cpu_server import set_kernels_aside

    clock, launched, accounts = Clock(), [], []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda: accounts.append(clock.account))
    monkeypatch.setattr(allocation, "assign_req_to_token_pool_cpu", None, raising=False)
    set_kernels_aside(clock, launched.append)
    clock.switch(MEMORY)
    allocation.assign_req_to_token_pool[(1,)]()
    assert (launched, accounts, clock.account) == (["assign_req_to_token_pool"], [ASIDE], MEMORY)
