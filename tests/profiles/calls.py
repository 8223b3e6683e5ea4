"""A program that makes every kind of pool call once, and the ranges that it should leave."""

import torch

from fusedpool import Holding, Sessions, StatePool, WindowPool, count_mismatches, fill_slots
from fusedpool.pools.scratch_bands import ScratchBands

# In the order that they open. Every size differs from its neighbours', and from any other argument's.
RANGES = [
    *[("fits", 40), ("extend", 3), ("decode", 2), ("step", 1), ("evict", 2), ("release", 1)],
    *[("alloc", 9), ("translate", 9), ("fill_slots", 8), ("count_mismatches", 7), ("free_window", 6), ("remap", 5)],
    *[("clear", None), ("bind", None), ("rebind", None), ("unbind", None)],
    *[("append", 1), ("evict_segments", 1), ("free", 9), ("free_segments", 0), ("needs", 2), ("acquire", 3)],
    *[("track", 2), ("commit", 2), ("donate", 1), ("held", 4), ("end_sessions", 2), ("release", 2)],
    *[("release_states", 2), ("sort_free", None), ("tick", None), ("free_pages", None), ("audit", None)],
    *[("settle", None), ("resize", None), ("clear", None)],
]


def make_every_call():
    pool, states = WindowPool(64, 64, page_size=4, ordered=True), StatePool(32, 4, policy="lazy")
    table, buffer = torch.zeros(4, 64, dtype=torch.int32), torch.zeros(260)
    pool.fits(40)
    pool.extend(table, [0, 1, 2], [0, 0, 0], [10, 10, 10])
    pool.decode(table, rows=torch.tensor([0, 1]), new_lens=[11, 11])
    pool.step(table, [0], [12])
    pool.evict(table, (0, 1), [0, 0], [4, 4])
    pool.release(table, [2], [0], [10])
    slots = pool.alloc(num_tokens=9)
    pool.translate(slots.view(3, 3))
    fill_slots(buffer, slots[:8], 1)
    count_mismatches(buffer, slots[:7], 1)
    pool.free_window(slots[:6])
    pool.remap(slots[:5], torch.zeros(5, dtype=torch.int64))
    bands = ScratchBands(4, 1, 1, "cpu", "auto")
    bound = bands.bind()
    bands.rebind(4)
    bands.unbind([bound])
    pool.append(slots[-1:], [9], [10])
    pool.evict_segments([slots[8:]])
    pool.free(slots)
    pool.free_segments([])
    states.needs([0, 1])
    states.acquire([0, 1, 2])
    states.track([0, 1])
    states.commit([0, 1])
    states.donate([0])
    states.held([0, 1, 2, 3])
    sessions = Sessions(table, pool, states)
    sessions.park("a", Holding(row=0, length=12, evicted=4))
    sessions.park("b", Holding(row=1, length=11, evicted=4))
    sessions.close(["a", "b"])
    pool.sort_free()
    pool.tick()
    pool.full.free_pages()
    pool.audit()
    pool.resize(32, 16)
    pool.clear()


if __name__ == "__main__":
    make_every_call()
