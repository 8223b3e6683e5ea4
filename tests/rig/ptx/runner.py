"""Launches the compiled kernels on the machine, for pools whose memory is the CPU's."""

import weakref
from typing import NamedTuple

import torch

from fusedpool.runtime._native import pack_words
from tests.rig.emulator import TrackedDevice
from tests.rig.guards import PATTERN
from tests.rig.ptx.compilers import compiled
from tests.rig.ptx.machine import KernelError, Outcome

_TRITON_SCRATCH = bytes(16)  # Triton adds two pointers to the parameters. These kernels use neither.


class Launch(NamedTuple):
    operation: str
    blocks: int
    outcome: Outcome


class BoundedDevice(TrackedDevice):
    """A kernel may touch what this device made, while that lives, and the tensors that the call in hand names."""

    def __init__(self):
        super().__init__()
        self._sizes = {}
        self.empty = self._poisoned

    def _poisoned(self, count, dtype=torch.int64):
        tensor = torch.empty(count, dtype=dtype)
        tensor.untyped_storage().fill_(PATTERN)
        return self._admit(tensor)

    def _admit(self, tensor):
        self._sizes[tensor.data_ptr()] = tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._sizes.pop, tensor.data_ptr(), None)
        return tensor

    def host_words(self, count):
        return self._admit(super().host_words(count))

    def memory(self, words):
        """The address and size of each allocation that a launch with these arguments may touch."""
        named = {address: size for address, (size, _) in self.regions_reached(words, descriptor=None).items()}
        return (self._sizes | named).items()


class Runner:
    """A race, or whatever else stops a kernel, is a `KernelError` from the call that launched it."""

    def __init__(self, setting):
        self.setting, self.device = setting, BoundedDevice()
        self.counting = False  # round trips, which is slower
        self.planted = {}  # kernels to run in place of the product's, by operation
        self.log = []

    def launch(self, op, blocks, seed, args, device):
        setting, words = self.setting, pack_words(args)
        kernel = self.planted.get(op.name) or compiled(op.name, setting)
        params = words + _TRITON_SCRATCH * (setting.variant == "triton")
        outcome = kernel.launch(blocks, setting.threads, params, device.memory(words), seed, counting=self.counting)
        self.log.append(Launch(op.name, blocks, outcome))
        if outcome.race:
            raise KernelError(outcome.race)
