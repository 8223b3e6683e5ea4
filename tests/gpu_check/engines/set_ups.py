"""The servers that are checked and raced, by the name of their step."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from tests.gpu_check.engines import models
from tests.gpu_check.engines.clients import Traffic

MORE_ARGUMENTS = "GPU_CHECK_SERVER"  # a JSON object of server arguments, which override all others
_ON_GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "attention_backend": "triton",  # NVIDIA and AMD both have it, and it needs no FlashInfer.
    "mem_fraction_static": 0.95,  # Only a limit, since each set-up sizes its pools.
}
_QUIET = {"random_seed": 0, "sleep_on_idle": True, "decode_log_interval": 100000}


def more_arguments():
    with suppress(ValueError):
        if isinstance(more := json.loads(os.environ.get(MORE_ARGUMENTS) or "{}"), dict):
            return more
    raise ValueError(f'{MORE_ARGUMENTS} must be a JSON object, such as {{"page_size": 64}}')


def server_arguments(device, server):
    from tests.sglang import engines  # It imports fusedpool, which is not yet built when the steps are listed.

    return engines.SERVER | _QUIET | ({} if device == "cpu" else _ON_GPU) | server | more_arguments()


class Check(NamedTuple):
    model: dict
    server: dict
    double_free: bool = False

    @property
    def runs_on_cpu(self):
        """Drafts and unified memory need Triton attention, which is too slow in its interpreter."""
        return not self.server.keys() & {"speculative_algorithm", "enable_unified_memory"}


_MAMBA = {"linear_attn_decode_backend": "triton", "linear_attn_prefill_backend": "triton"}
_TIGHT = {  # 32 requests would need about 6,000 tokens.
    "max_running_requests": 32,
    "max_total_tokens": 4096,
    "context_length": 1024,
    "chunked_prefill_size": 256,
    "schedule_conservativeness": 0.1,
    "cuda_graph_bs_decode": [1, 8, 32],
    "cuda_graph_bs_prefill": [64, 256],
}
_PAGED = _TIGHT | {"page_size": 16}
_FEW_WINDOW_PAGES = {"swa_full_tokens_ratio": 0.4}
_CHECKPOINTS = _MAMBA | {"mamba_track_interval": 64}
_LAZY = _CHECKPOINTS | {"mamba_radix_cache_strategy": "extra_buffer_lazy", "max_mamba_cache_size": 176}
_UNIFIED = {"enable_unified_memory": True}
_DRAFTS = {  # The model drafts for itself.
    "speculative_algorithm": "STANDALONE",
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3,
}
CHECKS = {
    "dense": Check(models.TINY_DENSE, _PAGED | {"enable_mixed_chunk": True}),
    "double-free": Check(models.TINY_DENSE, _TIGHT | {"page_size": 1}, double_free=True),
    "drafts": Check(models.TINY_DENSE, _PAGED | _DRAFTS),
    "window": Check(models.TINY_WINDOW, _PAGED | _FEW_WINDOW_PAGES),
    "window-page-1": Check(models.TINY_WINDOW, _TIGHT | _FEW_WINDOW_PAGES | {"page_size": 1}),
    "unified-window": Check(models.TINY_WINDOW, _PAGED | _UNIFIED),
    "mamba": Check(models.TINY_MAMBA, _TIGHT | _CHECKPOINTS | {"max_mamba_cache_size": 20}),
    "lazy-mamba": Check(models.TINY_MAMBA, _PAGED | _LAZY),
    "unified-mamba": Check(models.TINY_MAMBA, _PAGED | _LAZY | _UNIFIED),
}


class Race(NamedTuple):
    model: dict
    server: dict
    traffics: tuple[Traffic, ...]
    engine_gib: float = 0  # of GPU memory, for one side: weights, pools, graphs and activations
    rounds: int = 1
    traced: range | None = None  # If set, the host is sampled too, and the device is traced in these passes.
    on_cpu: "Race | None" = None  # what rehearses it


# Fewer than SGLang's, which take long to capture. With none, a small prefill is slow, which flatters gathering.
_PREFILL_GRAPHS = [*range(128, 1024, 128), *range(1024, 2048, 256), *range(2048, 8193, 512)]


def _server(running, tokens, **server):
    graphs = [1, 8, *range(running // 8, running + 1, running // 8)]
    sizes = {"max_running_requests": running, "max_total_tokens": tokens, "cuda_graph_bs_decode": sorted(set(graphs))}
    prefills = {"chunked_prefill_size": _PREFILL_GRAPHS[-1], "cuda_graph_bs_prefill": _PREFILL_GRAPHS}
    return {"load_format": "dummy", "context_length": 16384, **prefills, **sizes, **server}


RACES = {
    "race-small": Race(
        models.SMALL_WINDOW,
        _server(256, 131072, page_size=1),
        (Traffic("the scheduler is the bottleneck", 512, 256, 200), Traffic("few requests", 4, 256, 200)),
        engine_gib=4,
        rounds=3,
        traced=range(150, 210),
        on_cpu=Race(
            models.TINY_WINDOW,
            _server(8, 8192, page_size=1),
            (
                Traffic("a rehearsal", 16, 40, 24, samples=2),
                Traffic("a rehearsal, short of KV pages", 8, 40, 8, chat=True, turns=2),
            ),
            rounds=2,
            traced=range(5, 10),
        ),
    ),
    "race-dense": Race(  # 15 GiB of weights and 12 of KV
        models.DENSE_8B,
        _server(256, 98304, page_size=1),
        (
            Traffic("short of KV pages", 384, 600, 250, chat=True),
            Traffic("short of KV pages, with known lengths", 256, 600, 200),
            Traffic("nobody queues", 64, 600, 150),
            Traffic("samples of a prompt", 96, 2000, 100, chat=True, samples=8),
            Traffic("conversations", 80, 1500, 60, chat=True, turns=4),
        ),
        engine_gib=31,
    ),
    "race-mamba": Race(  # 17 GiB of weights, 6 of states and 4 of KV
        models.MAMBA_9B,
        _server(128, 131072, max_mamba_cache_size=120, **_MAMBA)
        | {"cuda_graph_bs_decode": [1, 8, 16, 24, 32, 40, 56, 72, 88, 104, 120]},
        (
            Traffic("short of state slots", 240, 600, 150, chat=True),
            Traffic("short of KV pages", 48, 4000, 150, chat=True),
        ),
        engine_gib=31,
    ),
}
