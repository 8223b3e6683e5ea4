"""What a plan tells its reader: what it assumed, and what would fit where the GPUs asked for do not."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

from fusedpool.admission.counts import whole_pages
from fusedpool.replay.config import Config, context_length, context_needs, least_sizes
from fusedpool.replay.plan.choices import mxfp4_kernels
from fusedpool.replay.plan.gpus import GB, Gpu, find_gpu
from fusedpool.replay.plan.requests import describe_caps
from fusedpool.replay.plan.running import RunningServer
from fusedpool.replay.plan.server import DECODE_BATCH, DRIVER_BYTES, EFFICIENCY, Server
from fusedpool.replay.trace import Trace

TP_SIZES = (1, 2, 4, 8, 16)
_LARGER_GPUS = ("H100", "H200", "B200", "MI300X", "B300")
_MOST_FRACTION = 0.92  # Above this, too little is left for activations to suggest it.
_CONTEXT_STEP = 1024
# A server's arguments that change whom it runs or evicts, each with the only value that the replay has.
_REPLAYED_AS = {
    "schedule_policy": "fcfs",
    "retraction_policy": "length",
    "radix_eviction_policy": "lru",
    "pp_size": 1,
    "enable_priority_scheduling": False,
    "enable_mixed_chunk": False,
    "enable_prefill_delayer": False,
    "min_free_slots_delay": None,
    "prefill_max_requests": None,
    "max_queued_requests": None,
    "hicache_storage_backend": None,
}


def fewest_gpus(server: Server, capacities: Mapping[str, int]) -> Server | None:
    """The same server on the fewest GPUs that hold its weights and these pools."""
    return next((more for tp in TP_SIZES if (more := replace(server, tp=tp)).holds(capacities)), None)


def what_would_fit(asked: Server, capacities: Mapping[str, int]) -> list[str]:
    """Changes to the command, any one of which holds the weights and these pools."""
    assert asked.gpu
    more = fewest_gpus(asked, capacities)
    ways = [f"--tp {more.tp}"] if more else []
    fewest = more.tp if more else math.inf
    for gpu in map(find_gpu, _LARGER_GPUS):
        larger = fewest_gpus(replace(asked, gpu=gpu), capacities) if gpu.mib > asked.gpu.mib else None
        if larger and larger.tp < fewest:
            ways.append(f"--gpu {gpu.name} --tp {larger.tp}")
            fewest = larger.tp
    if replace(asked, kv_cache_dtype="fp8_e4m3").holds(capacities):
        ways.append("--kv-cache-dtype fp8_e4m3")
    if replace(asked, mamba_ssm_dtype="bfloat16").holds(capacities):
        ways.append("--mamba-ssm-dtype bfloat16")
    for percent in range(math.ceil(asked.fraction * 100) or 1, round(_MOST_FRACTION * 100) + 1):
        if replace(asked, mem_fraction_static=percent / 100).holds(capacities):
            return [*ways, f"--mem-fraction-static {percent / 100:g}"]
    return ways


def longest_context(server: Server, trace: Trace, config: Config, needs: Mapping[str, int] | None = None) -> int | None:
    """The longest context that suits the trace and that the server holds a request of, in pools of at least `needs`."""

    def too_long(context_tokens: int) -> bool:
        floors = least_sizes(trace, replace(config, context_tokens=context_tokens))
        pools = {name: max(size, needs[name] if needs else 0) for name, size in floors.items()}
        return not replace(server, context_length=context_tokens).holds(pools)

    shortest = whole_pages(int(context_needs(trace, config).max()), _CONTEXT_STEP)
    contexts = range(shortest, server.context_tokens, _CONTEXT_STEP)
    num_held = bisect_left(contexts, True, key=too_long)
    return contexts[num_held - 1] if num_held else None


def assumptions(server: Server | RunningServer, trace: Trace, config: Config) -> list[str]:
    """With the options that replace them."""
    notes = _of_config(server, config) if isinstance(server, Server) else _of_running_server(server, config)
    notes.append(f"the pools must hold one request of {context_length(trace, config):,} tokens (--context-length)")
    if server.schedulers > 1:
        notes.append(
            f"each of {server.schedulers} schedulers gets the requests in turn; the figures are the first one's"
        )
    notes.append(f"max_new_tokens: {describe_caps(trace, config)}")
    if not config.caches(trace):
        notes.append("no prefix is reused" + (" (--no-prefix-cache)" if trace.prefixes else ": the log shows none"))
    return notes


def _of_config(server: Server, config: Config) -> list[str]:
    notes = [_clock(config, server.clock()), f"the weights are {server.weights.source} (--weights-gb)"]
    if mxfp4_kernels(server.model, server.gpu) == "unpacked":
        notes.append(f"SGLang unpacks the MXFP4 experts on this GPU, which adds {server.padding_bytes / GB:,.1f} GB")
    elif server.padding_bytes:
        notes.append(f"MXFP4 kernels pad the experts by {server.padding_bytes / GB:,.1f} GB on each GPU")
    if server.drafts:
        size = f", and take {server.draft_bytes / GB:,.1f} GB of each GPU" if server.draft_bytes else ""
        notes.append(f"drafts come from {server.drafts.source}{size} (--draft-config)")
    notes.append(f"keys and values take {server.kv_bits} bits (--kv-cache-dtype)")
    if server.model.has_ssm:
        notes.append(f"states take {8 * server.storage.state_bytes} bits (--mamba-ssm-dtype)")
    if server.gpu:
        share = f"the weights and pools get {server.fraction:g} of the rest"
        amd = ", which SGLang cuts by 15% for AITER" if server.aiter_cuts_fraction else ""
        notes.append(f"the driver takes {DRIVER_BYTES / GB:g} GB, and {share}{amd} (--mem-fraction-static)")
    if server.loses_window_pool:
        does = "may drop" if not server.gpu or server.gpu.platform == "unknown" else "drops"
        notes.append(
            f"attention runs on triton, since SGLang's default back end {does} this model's window pool "
            "(--model dense plans for one pool)"
        )
    per_node = server.gpu.per_node if server.gpu else Gpu.per_node
    if server.tp > per_node:
        notes.append(f"you add SGLang's --nnodes, --node-rank and --dist-init-addr, for more than {per_node} GPUs")
    return notes


def _of_running_server(server: RunningServer, config: Config) -> list[str]:
    notes = [_clock(config, None), "you keep the server's other flags"]
    arguments = server.arguments
    others = [name for name, value in _REPLAYED_AS.items() if arguments.values.get(name) not in (None, value)]
    if others:
        notes.append("the replay leaves out the server's " + ", ".join(f"--{n.replace('_', '-')}" for n in others))
    if config.host_tokens:
        notes.append(f"the prefix cache spills to {config.host_tokens:,} tokens on the host, at once (--host-tokens)")
    elif server.host_tokens is None:
        notes.append("no hierarchical cache, since the file does not show how many tokens it holds (--host-tokens)")
    if not server.is_priced and len(server.replayed_sizes) > 1:
        notes.append("the split stays as it is, since the file does not show what a token takes (--model-config)")
    if (config.windowed or config.unified) and not config.has_radix_cache:
        pool = "unified" if config.unified else "window"
        notes.append(f"SGLang sizes the {pool} pool itself if it has --disable-radix-cache and --max-running-requests")
    if config.writes_checkpoints and arguments.get("mamba_radix_cache_strategy", "") == "no_buffer":
        notes.append("a request has the state slots of extra_buffer_lazy, since the replay has no no_buffer")
    return notes


def _clock(config: Config, from_data_sheet: tuple[float, float] | None) -> str:
    clock = f"a step takes {config.step_ms:g} ms + {config.token_us:g} us a token"
    if from_data_sheet == (config.step_ms, config.token_us):
        clock += f": {DECODE_BATCH} decodes at {EFFICIENCY:.0%} of the data sheet's bandwidth and FLOPS, not measured"
    elif (config.step_ms, config.token_us) == (Config.step_ms, Config.token_us):
        clock += ", which describes no particular server"
    return f"{clock} (--step-ms, --token-us)"
