"""Counts the launches and host syncs of one call on a CPU, as a GPU would see them.

`fusedpool.bench.counting` must see every tensor made. A test counts on objects that it built earlier, so here a tensor
stands for device memory unless the test says otherwise.
"""

from contextlib import contextmanager
from dataclasses import dataclass

from torch.utils._python_dispatch import TorchDispatchMode

from fusedpool.bench.placement import INDEXING, NO_KERNEL, tensors_in, waits


@dataclass
class Counts:
    launches: int = 0
    host_syncs: int = 0


@contextmanager
def watch_pools(counts, pools):
    """Add what `pools` launch and wait for, which torch does not see."""
    before = [pool.stats() for pool in pools]
    yield
    for pool, earlier in zip(pools, before, strict=True):
        now = pool.stats()
        counts.launches += now.launches - earlier.launches
        counts.host_syncs += now.host_syncs - earlier.host_syncs


class OperatorCounter(TorchDispatchMode):
    """An operator on device memory is one launch, unless it only makes a view or allocates.

    The host has `host_tensors`, tensors made from Python values, and whatever is computed from those alone.
    """

    def __init__(self, counts, host_tensors):
        super().__init__()
        self._counts = counts
        self._host = {}  # by address; kept alive, so that no address is used twice
        self._note_host(host_tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        inputs, outputs = list(tensors_in([*args, *kwargs.values()])), list(tensors_in([result]))
        if name == "lift_fresh" or (inputs and all(map(self._is_host, inputs))):
            self._note_host(outputs)
        if all(map(self._is_host, inputs + outputs)) or func.is_view or name in NO_KERNEL:
            return result
        if name == "_local_scalar_dense":
            self._counts.host_syncs += 1
        else:
            self._counts.launches += 1
            values = tensors_in(args[2:]) if name in INDEXING else ()
            uploads = any(value.ndim == 0 and self._is_host(value) for value in values)
            self._counts.host_syncs += uploads or waits(name, args, kwargs)
        return result

    def _is_host(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._host

    def _note_host(self, tensors):
        self._host.update((tensor.untyped_storage().data_ptr(), tensor) for tensor in tensors)
