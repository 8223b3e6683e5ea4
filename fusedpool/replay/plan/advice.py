"""What a plan tells its reader: what it assumed, and what would fit where the GPUs asked for do not."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fusedpool.replay.config import Config, context_length
from fusedpool.replay.plan.gpus import GB, find_gpu
from fusedpool.replay.plan.server import DECODE_BATCH, DRIVER_BYTES, EFFICIENCY, Server
from fusedpool.replay.trace import Trace

TP_SIZES = (1, 2, 4, 8, 16)
_LARGER_GPUS = ("H100", "H200", "B200", "MI300X")
_MOST_FRACTION = 0.92  # Above this, too little is left for activations to suggest it.
_NODE_GPUS = 8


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
    if replace(asked, kv_cache_dtype="fp8_e4m3").holds(capacities):
        ways.append("--kv-cache-dtype fp8_e4m3")
    if replace(asked, mamba_ssm_dtype="bfloat16").holds(capacities):
        ways.append("--mamba-ssm-dtype bfloat16")
    for percent in range(math.ceil(asked.fraction * 100) or 1, round(_MOST_FRACTION * 100) + 1):
        if replace(asked, mem_fraction_static=percent / 100).holds(capacities):
            return [*ways, f"--mem-fraction-static {percent / 100:g}"]
    return ways


def assumptions(server: Server, trace: Trace, config: Config) -> list[str]:
    """With the options that replace them."""
    clock = f"a step takes {config.step_ms:g} ms + {config.token_us:g} us a token"
    if server.clock() == (config.step_ms, config.token_us):
        clock += f": {DECODE_BATCH} decodes at {EFFICIENCY:.0%} of the data sheet's bandwidth and FLOPS, not measured"
    elif (config.step_ms, config.token_us) == (Config.step_ms, Config.token_us):
        clock += ", which describes no particular server"
    notes = [f"{clock} (--step-ms, --token-us)", f"the weights are {server.weights.source} (--weights-gb)"]
    notes.append(f"keys and values take {server.kv_bits} bits (--kv-cache-dtype)")
    if server.model.state:
        notes.append(f"states take {server.state_bits} bits (--mamba-ssm-dtype)")
    if server.gpu:
        share = f"the weights and pools get {server.fraction:g} of the rest"
        amd = ", which SGLang cuts by 15% on AMD GPUs" if server.on_aiter else ""
        notes.append(f"the driver takes {DRIVER_BYTES / GB:g} GB, and {share}{amd} (--mem-fraction-static)")
    if server.loses_window_pool:
        does = "may drop" if not server.gpu or server.gpu.platform == "unknown" else "drops"
        notes.append(
            f"attention runs on triton, since SGLang's default back end {does} this model's window pool "
            "(--model dense plans for one pool)"
        )
    longest = context_length(trace, config)
    notes.append(f"no request needs over {longest:,} tokens; for longer ones, raise SGLang's --context-length")
    if not config.caps(trace).all():
        notes.append(
            "a request with no max_new_tokens in the log asks for just its output, the best case (--max-new-tokens)"
        )
    if not config.caches(trace):
        notes.append("no prefix is reused" + (" (--prefix-cache)" if trace.prefixes else ": the log has no hash_ids"))
    if config.decode_reserve:
        notes.append("SGLang runs with the fusedpool plugin and its admission (--no-decode-reserve)")
    if config.draft_tokens:
        notes.append("drafts take no memory but their tokens: no draft model, and no copies of states")
    if server.tp > _NODE_GPUS:
        notes.append(f"you add SGLang's --nnodes, --node-rank and --dist-init-addr, for more than {_NODE_GPUS} GPUs")
    return notes
