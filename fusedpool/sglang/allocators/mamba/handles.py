"""What SGLang is given where it expects a slot's tensor."""

from typing import Any

import torch

from fusedpool.pools.staged_slots import SlotRef


class SlotTensor(torch.Tensor):
    """A slot's id, as a scalar or a vector of one, that knows where the slot is. It needs no copying."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    ref: SlotRef

    @staticmethod
    def of(view: torch.Tensor, ref: SlotRef) -> "SlotTensor":
        """`view` must be the caller's own, since it becomes the slot."""
        view.__class__ = SlotTensor
        view.ref = ref  # type: ignore[attr-defined]
        return view  # type: ignore[return-value]

    def unsqueeze(self, dim: int) -> "SlotTensor":
        return SlotTensor.of(torch.unsqueeze(self, dim), self.ref)

    def __getitem__(self, index: Any) -> "SlotTensor":
        return SlotTensor.of(super().__getitem__(index), self.ref)

    def clone(self, **_: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)


def never_copied(slots: torch.Tensor) -> SlotTensor:
    """A view of `slots` that gives a view again where SGLang would copy it."""
    return SlotTensor.of(slots[...], SlotRef(slots, 0, staged=False))


class Checkpoint(SlotRef):
    """An item of a request's ping-pong buffer. Most come and go unread, so it is a tensor only once it is copied.

    SGLang calls these methods as it would a tensor's.
    """

    __slots__ = ()

    def unsqueeze(self, dim: int) -> "Checkpoint":
        return self

    def clone(self) -> torch.Tensor:
        return self.view()

    def reshape(self, *_: int) -> torch.Tensor:
        return self.view()
