"""Faults, learnt with no read of the device: a call that meets one also writes it to the host's memory.

What the host sees there depends on timing, but every fault bears its call's stamp. So a caller that has waited for the
calls up to some stamp, and looks only at those, sees the same on every rank.
"""

from typing import NamedTuple

import torch

from fusedpool.kernels.layout import Fault


class Alarm(NamedTuple):
    """All the faults of one kind since the alarms were last taken."""

    first_stamp: int
    page: int  # of the first
    last_stamp: int


class Alarms:
    def __init__(self, words: torch.Tensor) -> None:
        self._words = words.numpy().reshape(-1, len(Alarm._fields))
        self._silence = bytes(self._words.nbytes)

    def raised_before(self, stamp: int) -> bool:
        return self._words.tobytes() != self._silence and any(0 < first < stamp for first in self._words[:, 0])

    def take(self) -> dict[Fault, Alarm]:
        """Return and clear them. The pool must be settled."""
        raised = {Fault(kind): Alarm(*words) for kind, words in enumerate(self._words.tolist()) if words[0]}
        self._words[:] = 0
        return raised
