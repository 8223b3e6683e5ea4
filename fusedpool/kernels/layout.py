"""Where each word of a pool's device state lives. `csrc/pool.h` mirrors this file.

A **mark** is one int32 per page. Its top bits hold the kind that holds the page, or 0 if it is free. The rest is
UNCLAIMED for a held page, the kind that held it last for a free one, and an item's index while a free claims it.
"""

from enum import IntEnum

KIND_SHIFT = 28
UNCLAIMED = (1 << KIND_SHIFT) - 1
MAX_ITEMS = (1 << 28) - 1  # per call, and pages per pool: an index must fit in a claim and in a fault key
MAX_SLOTS = (1 << 31) - 1  # tables are int32
MAX_BLOCKS = 512
WORDS_PER_ITEM = 8  # Clearing this many mapping entries or buffer words counts as one item of work.
NO_FAULT = (1 << 63) - 1
OPERATION_BITS = 5  # A stamp is `read epoch << OPERATION_BITS | operation`.

# The control block, in int64 words. It opens with a head and a tail for each of two rings.
FAULT_STAMP, FAULT_KIND, FAULT_PAGE = 4, 5, 6
READ_WORDS = 7  # what the host reads back
PENDING_LOW, PENDING_HIGH = 7, 8  # the running call's first fault: `index << 35 | kind << 32 | half of the page`
START, PEER_START, GRANTED = 9, 10, 11  # what one launch of a spread operation leaves for the next
BLOCK_COUNTS = 12
CONTROL_WORDS = BLOCK_COUNTS + MAX_BLOCKS

# A view's descriptor, in int64 words. Each side is a ring, marks, counters, a capacity and a kind.
PAGE_SIZE, PAGE_SHIFT, CONTROL, MAPPING, MEMORY, BLOCK_WORDS, MAIN_SIDE, PEER_SIDE, ALARMS = 0, 1, 2, 3, 4, 5, 6, 11, 16

# The alarms, in host memory that only a faulting call writes to. For each kind of fault: the stamp and the page of the
# first since the host last cleared them, and the stamp of the latest.
ALARM_WORDS = 3

WHOLE = 0  # the phase in which one block does all of an operation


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


ONE_BLOCK = 0  # in place of a count of phases: this kernel never spreads

# Each kernel, with the launches that it takes when spread over many blocks. Its place here is its number in a stamp.
PHASES = {
    "alloc": 2,
    "extend": 2,
    "append": 2,
    "decode": 2,
    "step": ONE_BLOCK,
    "release": 3,
    "evict": 3,
    "free": 3,
    "free_window": 3,
    "free_segments": 3,
    "remap": 2,
    "acquire": 2,
    "track": 2,
    "commit": ONE_BLOCK,
    "donate": ONE_BLOCK,
    "release_states": ONE_BLOCK,
    "held": ONE_BLOCK,
    "translate": 1,
    "fill_slots": 1,
    "count_mismatches": 1,
}
OPERATIONS = tuple(PHASES)
OPERATION_CODES = {name: code for code, name in enumerate(OPERATIONS)}


def restamp(stamp: int, operation: str) -> int:
    return stamp >> OPERATION_BITS << OPERATION_BITS | OPERATION_CODES[operation]


def held_mark(kind: int) -> int:
    return kind << KIND_SHIFT | UNCLAIMED
