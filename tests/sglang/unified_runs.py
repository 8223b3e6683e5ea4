"""Engine runs on unified memory, and the launches of each event in them."""

import json
import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import count as counter
from types import SimpleNamespace

import pytest

from tests.sglang import client, marked_model, set_ups
from tests.sglang.engines import around
from tests.sglang.forked import STRICT_CHECKS, run_forked
from tests.sglang.runs import LAZY, lines_of

# SGLang's one model with all three kinds needs a GPU. This is the Mamba model, whose first layer keeps a window too.
_WITH_WINDOW = {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0], "sliding_window": marked_model.WINDOW}
MODELS = {
    "window": ("swa", {}),
    "state": ("gdn", LAZY),
    "window+state": ("gdn", {**LAZY, "json_model_override_args": json.dumps(_WITH_WINDOW)}),
}
_GPU_PATHS = ("sglang.kernels.ops.memory.", "sglang.kernels.ops.kvcache.")


def serve(
    kinds,
    *scripts,
    count=8,
    new=40,
    stock=False,
    real=False,
    counted=False,
    plant=None,
    prepare=None,
    env=None,
    **server,
):
    """A run on the marked model, or on the `real` one, whose every answer is right."""
    model, options = MODELS[kinds]
    model = server.pop("model_path", model)
    server = {"page_size": 16, "enable_unified_memory": True, "attention_backend": "triton", **options, **server}
    env = {
        "FUSEDPOOL_DISABLE" if stock else "FUSEDPOOL_STRICT": "1",
        "SGLANG_SWA_EVICTION_INTERVAL": "16",
        "SGLANG_ENABLE_RUNNING_REQS_CHECK": "1",
        # These are there to stop a server whose count is wrong, and launch by themselves.
        **({} if plant or counted else {**STRICT_CHECKS, "SGLANG_INVARIANT_CHECK": "2"}),
        **(env or {}),
    }
    prepare = partial(_prepare, kinds, real, counted, plant or prepare, server)
    result, log = run_forked(client.serve, model, scripts, count, new, server, 0, prepare, env=env)
    run = SimpleNamespace(**result, lines=lines_of(log), rank=result["ranks"][0])
    assert run.matched == len(run.outputs) >= count
    decisions = [line.partition(":")[0] for line in run.lines if "active" in line]
    assert decisions == ["fusedpool inactive" if stock else "fusedpool active"] * len(run.ranks)
    assert not run.rank["padding_cached"] and bool(run.rank.get("faults")) == bool(plant)
    return run


class DecodeKernel:
    """SGLang's, which takes Triton's interpreter a program for each request."""

    def __getitem__(self, grid):
        def launch(lens, last, free_pages, out, page_size):
            fresh = lens.numpy() % page_size == 1
            out.numpy()[:] = last.numpy() + 1
            out.numpy()[fresh] = free_pages.numpy()[: fresh.sum()] * page_size

        return launch


class _Client(client.Client):
    def alike(self):
        """All reach each event in the same step."""
        self.generate([self.tokens(49) for _ in range(self.count)])

    def crowds(self):
        """Each prompt has a checkpoint to donate, and each wave pushes out another's. The last goes on from them."""
        for _ in range(5):
            prompts = [self.tokens(65) for _ in range(self.count)]
            self.generate(prompts, {**self.sampling, "max_new_tokens": 2})
        self.generate([[*prompt, 7] for prompt in prompts])

    def refused_beams(self):
        with pytest.raises(ValueError, match="Beam search is not supported with SWA/mamba"):
            self.engine.generate(None, {"max_new_tokens": 4, "beam_width": 2}, self.tokens(8))

    def hopeful(self):
        """From here on requests might stop early, so SGLang admits more than will fit. None does stop."""
        self.sampling = {**self.sampling, "ignore_eos": False}


def _prepare(kinds, real, counted, plant, server):
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.kv.alloc import band, chain
    from sglang.srt.mem_cache.prefill_budget import ChainPrefillBudget

    def with_whole_window(prepare, backend, batch):
        """This back end's decode reads one token fewer of the window than transformers does."""
        lengths = backend.window_lengths
        backend.window_lengths = {name: n + batch.forward_mode.is_decode() for name, n in lengths.items()}
        prepare(backend, batch)
        backend.window_lengths = lengths

    def noting(name, method, *args, **kwargs):
        calls[name] += 1
        return method(*args, **kwargs)

    def debiting(reserve, *args, **kwargs):
        calls["states debited"] += kwargs.get("state_slots", 0)
        return reserve(*args, **kwargs)

    def decoding(run_batch, scheduler, batch, *args, **kwargs):
        for req, length in zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True):
            # With overlap, a boundary's result comes a step later.
            if batch.forward_mode.is_decode() and (held := req.kv.mamba_ping_pong_empty):
                place = "at a boundary" if length % LAZY["mamba_track_interval"] < 2 else "elsewhere"
                calls[f"checkpoints {place}"] = max(calls[f"checkpoints {place}"], held.count(False))
        return run_batch(scheduler, batch, *args, **kwargs)

    def arriving(add_to_queue, scheduler, req, *args, **kwargs):
        """SGLang does this when it falls idle, and whether it does so between two turns depends on timing."""
        if not req.retraction_count:
            scheduler.new_token_ratio_tracker.reset()
        return add_to_queue(scheduler, req, *args, **kwargs)

    calls, events = Counter(), dict
    around(Scheduler, "_add_request_to_queue", arriving)
    around(ChainPrefillBudget, "reserve", debiting)
    around(Scheduler, "run_batch", decoding)
    around(band.Band, "_move_pages", partial(noting, "moves"))
    around(band.Band, "_topmost_survivor", partial(noting, "walks"))
    around(band.FloatBand, "relocate_into", partial(noting, "walks"))
    around(client, "_audit", lambda audit, scheduler: {**audit(scheduler), "calls": calls, "events": events()})
    client.Client = _Client
    if real:
        around(TritonAttnBackend, "init_forward_metadata", with_whole_window)
    else:
        marked_model.install()
        client.count_matches = lambda model, answers: marked_model.count_matches(kinds, answers)
        chain.alloc_decode_kernel = DecodeKernel()
    if server.get("attn_dp_size"):
        set_ups.share_between_two_ranks()
    if server.get("kv_cache_dtype"):
        set_ups.allow_fp8_latents()
    if counted:
        events = _count_launches()
    if plant:
        plant()


def free_twice(method, nth):
    """Plant a bug: the `nth` call of this method of the pool or the storage that frees anything is made twice.

    Bands that count too few pages may come to overlap with no further alarm, so the buffer is spoilt as well.
    """
    from fusedpool.sglang.allocators.unified.pool import ChainPool
    from fusedpool.sglang.allocators.unified.storage import ChainStorage

    calls = counter(1)

    def faulty(free, owner, *args, **kwargs):
        free(owner, *args, **kwargs)
        if args[0] != [] and next(calls) == nth:
            free(owner, *args, **kwargs)
            (owner._chain if isinstance(owner, ChainPool) else owner.allocator).arena.raw.fill_(1)

    around(ChainPool if hasattr(ChainPool, method) else ChainStorage, method, faulty)


def _count_launches():
    """Gives a function for the most that each event has launched in one step. An inner event is counted apart.

    It also gives the most that one step had of some things, such as finishes.
    """
    import torch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.kv.alloc import chain as chain_module
    from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent
    from torch.utils._python_dispatch import _disable_current_modes
    from triton.runtime.jit import KernelInterface

    from fusedpool.runtime.launcher import Launcher
    from tests.rig.costs import Counts, OperatorCounter

    most, step, events = {}, defaultdict(Counts), []

    def launching(launch, *args, **kwargs):
        if events:
            step[events[-1]].launches += 1
        with _disable_current_modes():  # The interpreter's own copies are no launches.
            return launch(*args, **kwargs)

    def watch(event, method, *args, **kwargs):
        events.append(event)
        try:
            with _disable_current_modes(), OperatorCounter(step[event], ()):
                return method(*args, **kwargs)
        finally:
            events.pop()

    def next_step(next_batch, scheduler, *args, **kwargs):
        if not most:  # By now the plugin has put in its own hooks and classes, so these go around them.
            chain, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
            storage = type(chain.storage)
            for event, owner, name in (
                ("decode", type(chain), "decode"),
                ("boundary", storage, "take_tracking_slots"),
                ("checkpoints", MambaComponent, "prepare_for_caching_req"),
                ("checkpoints", storage, "bind_checkpoints"),
                ("move", type(chain), "_make_room"),
                ("frees", type(chain.pool), "_apply"),
                ("each free", storage, "release_state"),
                ("each free", storage, "advance"),
                ("each free", type(cache), "free_kv_row"),
                ("each free", type(cache), "evict_for_alloc"),
                ("each free", type(chain), "free_group_end"),
                ("each free", type(chain.forward_steps), "forward_processed"),
            ):
                around(owner, name, partial(watch, event))
            for thing, owner, name in (
                ("nodes evicted", type(cache), "_apply_eviction_result"),
                ("old checkpoints", storage, "release_tracking_slot"),
                ("checkpoints made", storage, "donate_tracking_slot"),
                ("checkpoints made", storage, "copy_state"),
                ("finishes", storage, "release_row"),
            ):
                around(owner, name, partial(tally, thing))
            most["syncs"] = 0
        end_step()
        return next_batch(scheduler, *args, **kwargs)

    def end_step():
        for event, counts in step.items():
            most[event] = max(most.get(event, 0), counts.launches)
            most["syncs"] += counts.host_syncs
        step.clear()
        return most

    def tally(thing, method, *args, **kwargs):
        step[thing].launches += 1
        return method(*args, **kwargs)

    for kernel in (KernelInterface, type(chain_module.alloc_decode_kernel)):
        around(kernel, "__getitem__", lambda with_grid, *args: partial(launching, with_grid(*args)))
    around(Launcher, "launch", launching)
    around(Scheduler, "get_next_batch_to_run", next_step)
    # SGLang's table kernels have slower forms for CPU tensors. Send them down the GPU's path.
    torch.Tensor.is_cuda = property(
        lambda _: bool(events) and sys._getframe(1).f_globals["__name__"].startswith(_GPU_PATHS)
    )
    return end_step
