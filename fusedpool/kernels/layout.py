"""The words of a pool's device state. `csrc/pool.h` has the same structures, under the same names.

A page's **status** is one int32. Its top bits hold the kind that holds the page, or 0 if it is free. The rest is
UNCLAIMED for a held page, the kind that held it last for a free one, and an item's index while a free claims it.
"""

from ctypes import POINTER, Structure, c_int32, c_int64
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
import torch

KIND_SHIFT = 28
UNCLAIMED = (1 << KIND_SHIFT) - 1
MAX_ITEMS = (1 << 28) - 1  # per call, and pages per pool: an index must fit in a claim and in a fault key
MAX_SLOTS = (1 << 31) - 1  # tables are int32
MAX_BLOCKS = 512
NO_FAULT = (1 << 63) - 1
OPERATION_BITS = 6  # A stamp is `epoch << OPERATION_BITS | the operation's code`.

_Count = TypeVar("_Count", int, np.ndarray, torch.Tensor)


class Kind(IntEnum):
    FULL = 1
    WINDOW = 2
    STATE = 3
    DONATED = 4  # a state slot that has left its row, for a prefix cache


class Fault(IntEnum):
    DOUBLE_FREE = 1
    OUT_OF_RANGE = 2
    NOT_HELD = 3
    EXHAUSTED = 4
    BAD_PEER = 5
    BAD_COPY = 6


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Counters(Structure):
    _fields_ = _words("head tail")  # ids ever taken from a ring, and ever put in


class Control(Structure):
    _fields_ = (
        ("counters", Counters * 2),
        *_words("fault_stamp fault_kind fault_page"),  # The host reads back as far as here.
        *_words("pending_low pending_high"),  # the running call's first fault: `index << 35 | kind << 32 | half a page`
        *_words("start peer_start granted"),  # what one launch of a spread operation leaves for the next
        ("block_counts", c_int64 * MAX_BLOCKS),
    )


class Alarm(Structure):
    """One for each kind of fault, in host memory that only a faulting call writes to."""

    _fields_ = _words("first_stamp page last_stamp")


class Ring(Structure):
    """A first-in first-out ring of free ids, and the kind that an operation holds them as."""

    _fields_ = (
        ("ids", POINTER(c_int32)),  # [capacity]
        ("status", POINTER(c_int32)),  # [capacity + 1]
        ("counters", POINTER(Counters)),
        *_words("capacity kind"),
    )


class Pool(Structure):
    """All that an operation may touch of a pool."""

    _fields_ = (
        *_words("page_size page_shift"),  # The shift is -1 where the size is no power of two.
        ("control", POINTER(Control)),
        ("mapping", POINTER(c_int64)),  # from full slots to window slots; null without a window side
        ("memory", POINTER(c_int64)),  # null unless several kinds share one buffer
        ("block_words", c_int64),
        ("clears_all", c_int64),  # every block that is taken is zeroed, and not just one that changes kind
        ("pages", Ring),
        ("peers", Ring),  # of capacity 0 where an operation serves one side only
        ("alarms", POINTER(Alarm)),
    )


def word_of(field: Any) -> int:
    """Where a field, such as `Control.start`, lies in its structure."""
    return int(field.offset) // 8


def held_status(kind: int) -> int:
    return kind << KIND_SHIFT | UNCLAIMED


def cdiv(dividend: _Count, divisor: int) -> _Count:
    """Division that rounds up, of an integer or of each integer in an array or a tensor."""
    quotient: _Count = -(-dividend // divisor)
    return quotient
