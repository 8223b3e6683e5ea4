"""`python -m tests.gpu_check.streams DEVICE`: drives pools as an overlapped server does, with any host sync an error.

One stream allocates. Another, which is made to lag, replays a captured forward pass and then frees. Nothing but the
pools themselves puts the next allocation behind those frees.
"""

import random
import sys
from contextlib import contextmanager, nullcontext

import torch

from fusedpool import StatePool, WindowPool, count_mismatches, fill_slots, warm_up
from fusedpool.pools.selfcheck import device_state
from fusedpool.runtime.backends import variants_for
from fusedpool.runtime.device import open_device

ROWS, PAGE, WINDOW, STEPS, WAVES = 96, 4, 8, 24, 4
_PAGES = 17 * ROWS  # little more than one wave needs, so the rings go round
_LAG_CYCLES = 2_000_000  # about a millisecond


class Host:
    """Does at once, and in order, what `Gpu` queues."""

    device = "cpu"
    scheduling = forwarding = forbidding_syncs = nullcontext

    def capture(self, function):
        function()
        return function


class Gpu:
    device = "cuda"

    def __init__(self):
        self._schedule, self._forward = torch.cuda.Stream(), torch.cuda.Stream()

    def scheduling(self):
        return torch.cuda.stream(self._schedule)

    @contextmanager
    def forwarding(self):
        self._forward.wait_stream(self._schedule)
        with torch.cuda.stream(self._forward):
            torch.cuda._sleep(_LAG_CYCLES)
            yield

    @contextmanager
    def forbidding_syncs(self):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()

    def capture(self, function):
        function()  # so that torch loads its own kernels outside the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        return graph.replay


class Model:
    """Each pass checks the marker that every row's last pass left on both sides, and leaves a new one."""

    def __init__(self, pool, backend):
        self._pool, self._backend, device = pool, backend, pool.device
        self._caches = torch.zeros(2, (_PAGES + 1) * PAGE, 8, dtype=torch.int32, device=device).unbind()
        self._markers = torch.arange(ROWS, dtype=torch.int32, device=device)
        self.slots, self.last_slots = torch.full((2, ROWS), -1, device=device).unbind()
        self.mismatches = torch.zeros((), dtype=torch.int64, device=device)
        warm_up(device, backend=backend)

    def forward(self):
        for cache, slots in self._sides(self.last_slots):
            self.mismatches += count_mismatches(cache, slots, self._markers, backend=self._backend)
        self._markers += ROWS
        for cache, slots in self._sides(self.slots):
            fill_slots(cache, slots, self._markers, backend=self._backend)
        self.last_slots.copy_(self.slots)

    def _sides(self, slots):
        return zip(self._caches, (slots, self._pool.translate(slots)), strict=True)


def serve(runtime, backend):
    """All that must be the same wherever it runs."""
    pool = WindowPool(_PAGES, _PAGES, PAGE, device=runtime.device, backend=backend)
    states = StatePool(4 * ROWS, ROWS, policy="lazy", device=runtime.device, backend=backend)
    table, model = torch.zeros(ROWS, 64, dtype=torch.int32, device=pool.device), Model(pool, backend)
    forward, rng, rows, zeros = runtime.capture(model.forward), random.Random(0), list(range(ROWS)), [0] * ROWS
    given = []  # which also keeps each alive for the other stream
    with runtime.forbidding_syncs():
        for _ in range(WAVES):
            lens, evicted = [rng.randrange(WINDOW, 40) for _ in rows], zeros
            with runtime.scheduling():
                given.append(pool.extend(table, rows, zeros, lens))
                states.acquire(rows)
            for step in range(1, STEPS + 1):
                lens, is_due = [length + 1 for length in lens], step % 6 == 0
                with runtime.scheduling():
                    slots, window_slots = pool.step(table, rows, lens)
                    given += [slots, window_slots, *([states.track(rows)] if is_due else [])]
                    pool.tick()
                with runtime.forwarding():
                    model.slots.copy_(slots)
                    forward()
                    if is_due:
                        starts, evicted = evicted, [(length - WINDOW) // PAGE * PAGE for length in lens]
                        pool.evict(table, rows, starts, evicted)
                        states.commit(rows)
            with runtime.forwarding():
                pool.release(table, rows, zeros, lens, evicted=evicted)
                states.release(rows)
                model.last_slots.fill_(-1)
    syncs = pool.stats().host_syncs + states.stats().host_syncs
    pool.audit()
    states.audit()
    return {
        "host syncs": syncs,
        "overwritten markers": model.mismatches.item(),
        "slots": [tensor.tolist() for tensor in given],
        "state": device_state(pool) + device_state(states),
    }


def differences(runtime, backend):
    expected = serve(Host(), "reference") | {"host syncs": 0, "overwritten markers": 0}
    return [name for name, found in serve(runtime, backend).items() if found != expected[name]]


def main(device):
    passed = True
    for backend in variants_for("auto", open_device(device)):
        wrong = differences(Host() if device == "cpu" else Gpu(), backend)
        print(f"{backend}, {WAVES * STEPS} steps:", f"WRONG {', '.join(wrong)}" if wrong else "equals the reference")
        passed &= not wrong
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
