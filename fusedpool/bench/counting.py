"""Counts launches and host syncs as a GPU would see them: PyTorch's, the pools' own, and Triton's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedpool.bench.trial import Counts, Trial
from fusedpool.pools.base import Pool

NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "record_stream", "is_pinned"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive", "equal", "bincount"}


def count(trial: Trial, device: torch.device) -> Counts:
    """Make one call of `trial`, untimed."""
    call, counts = trial.prepare(), Counts()
    with trial.watch(counts), OperatorCounter(counts, trial.host_tensors(), on_gpu=device.type != "cpu"):
        trial.result = call()
    return counts


@contextmanager
def watch_pools(counts: Counts, pools: Sequence[Pool]) -> Iterator[None]:
    """Add what `pools` launch and wait for, which goes around PyTorch's dispatcher."""
    before = [pool.stats() for pool in pools]
    yield
    for pool, earlier in zip(pools, before, strict=True):
        now = pool.stats()
        counts.launches += now.launches - earlier.launches
        counts.host_syncs += now.host_syncs - earlier.host_syncs


@contextmanager
def watch_triton(counts: Counts) -> Iterator[None]:
    """Add the launches of every Triton kernel but fusedpool's, which their pools count."""
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    def counted(kernel: Any, grid: Any) -> Any:
        counts.launches += not kernel.fn.__module__.startswith("fusedpool.")
        return with_grid(kernel, grid)

    with patch.object(KernelInterface, "__getitem__", counted):
        yield


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def waits(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the host needs a value from this operator, or the size of its result, before it can go on."""
    if name in INDEXING:
        return any(index.dtype is torch.bool for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


class OperatorCounter(TorchDispatchMode):
    """An operator on device memory is one launch, unless it only makes a view or allocates.

    On CPU every tensor stands for device memory, except `host_tensors`, tensors made from Python values, and whatever
    is computed from those alone: a scheduler's arithmetic on its host copies costs a GPU nothing.
    """

    def __init__(self, counts: Counts, host_tensors: Iterable[torch.Tensor], *, on_gpu: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts
        self._on_gpu = on_gpu
        self._host: dict[int, torch.Tensor] = {}  # kept alive, so that no address is used twice
        self._note_host(host_tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs, outputs = list(tensors_in([*args, *kwargs.values()])), list(tensors_in([result]))
        if not self._on_gpu and (name == "lift_fresh" or (inputs and all(map(self._is_host, inputs)))):
            self._note_host(outputs)
        places = {self._is_host(tensor) for tensor in (*inputs, *outputs)}
        if False not in places or func.is_view or name in NO_KERNEL:
            return result
        if name == "_local_scalar_dense":
            self._counts.host_syncs += 1
        elif self._on_gpu and True in places and name in ("_to_copy", "copy_"):
            self._counts.host_syncs += not kwargs.get("non_blocking", any(arg is True for arg in args))
        else:
            self._counts.launches += 1
            values = tensors_in(args[2:]) if name in INDEXING else ()
            uploads = any(value.ndim == 0 and self._is_host(value) for value in values)
            self._counts.host_syncs += uploads or waits(name, args, kwargs)
        return result

    def _is_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu if self._on_gpu else tensor.untyped_storage().data_ptr() in self._host

    def _note_host(self, tensors: Iterable[torch.Tensor]) -> None:
        self._host.update((tensor.untyped_storage().data_ptr(), tensor) for tensor in tensors)
