"""What is served: the built-in models and their targets, and traffic that is drawn or taken from a trace."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusedpool.replay.trace import NO_LIMIT, Trace

PROMPT_TOKENS, NEW_TOKENS = 256, 400  # on average
CHAT_PROMPT_TOKENS, CHAT_NEW_TOKENS, CHAT_ASKED_TOKENS = 600, 250, 4096
STOP, TOKEN = 2, 5  # what the stubbed model writes
TARGET_RUNNING = 256  # Targets apply from this many running requests.
_POOL_TOKENS_PER_REQUEST, _CHAT_POOL_TOKENS_PER_REQUEST = 1024, 512
_CHAT_SIGMA = 0.7
_STATE_SLOTS_PER_REQUEST = 8
_TOKENS = range(3, 512)

_SIZES = {
    "vocab_size": _TOKENS.stop,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "dtype": "float32",
}
_DENSE = {**_SIZES, "architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_DRAFT = {**_DENSE, "architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
_WINDOW = {
    **_SIZES,
    "architectures": ["Olmo3ForCausalLM"],
    "model_type": "olmo3",
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"],
}
_MAMBA = {
    **_SIZES,
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_EXTRA_BUFFER = {"mamba_radix_cache_strategy": "extra_buffer", "mamba_track_interval": 256}
_LAZY = {"mamba_radix_cache_strategy": "extra_buffer_lazy", "mamba_track_interval": 64}
_UNIFIED = {"enable_unified_memory": True}
SAME_PASSES = {"min_free_slots_delay": 1}  # The plugin then gathers no rows, so that like steps are compared.
_EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3,
}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    arrival: int = 0  # in forward passes
    max_new_tokens: int = 0  # if it asks for more than it writes
    follows: int | None = None  # the index of a request whose answer it waits for, instead of `arrival`

    @property
    def asked_tokens(self) -> int:
        return max(self.max_new_tokens, self.new_tokens)

    @property
    def tokens_before_stop(self) -> int:
        """A request that asks for more than it writes ends on a stop token, which is one of its new tokens."""
        return self.new_tokens - 1 if self.max_new_tokens > self.new_tokens else self.new_tokens


def request_id(index: int, arrival: int, new_tokens: int, follows: int | None = None, pause: int = 0) -> str:
    """The id tells the scheduler's process when a request arrives, and where the model stops it.

    A request that `follows` another arrives `pause` after that other is answered.
    """
    return f"{index}-{arrival if follows is None else f'{pause}after{follows}'}-{new_tokens}"


@dataclass(frozen=True)
class SetUp:
    name: str
    server: Mapping[str, Any]
    target: float | None = None  # the least gain in memory work, on a CPU
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by the server argument that takes its path
    chat: bool = False  # whether it is served chat traffic, in a pool that is too small for all of it


def _built_in(name: str, target: float, model: Mapping[str, Any], **server: Any) -> SetUp:
    draft = {"speculative_draft_model_path": _DRAFT} if "speculative_algorithm" in server else {}
    return SetUp(name, {"page_size": 16, **server}, target, {"model_path": model, **draft})


BUILT_IN = {
    set_up.name: set_up
    for set_up in (
        # The first three have SGLang's defaults for a GPU.
        _built_in("window-page-1", 4, _WINDOW, page_size=1),
        _built_in("dense-page-1", 2.5, _DENSE, page_size=1),
        _built_in("mamba-page-1", 2.5, _MAMBA, page_size=1, **_EXTRA_BUFFER),
        _built_in("window", 4, _WINDOW),
        _built_in("dense", 2.5, _DENSE),
        _built_in("mamba", 2.5, _MAMBA, **_LAZY),
        _built_in("unified-window", 2, _WINDOW, **_UNIFIED),
        _built_in("unified-mamba", 2, _MAMBA, **_LAZY, **_UNIFIED),
        _built_in("eagle", 2, _DENSE, **_EAGLE),
        SetUp("capped", {"page_size": 1}, None, {"model_path": _DENSE}),
        SetUp("chat", {"page_size": 1}, None, {"model_path": _DENSE}, chat=True),
    )
}


def sized_server(set_up: SetUp, running: int, requests: Sequence[Request]) -> dict[str, Any]:
    """The server arguments of `set_up`, with pools in proportion to `running` unless it sizes them itself."""
    longest = max(len(request.prompt) + request.asked_tokens for request in requests)
    per_request = _CHAT_POOL_TOKENS_PER_REQUEST if set_up.chat else _POOL_TOKENS_PER_REQUEST
    sizes = {
        "max_running_requests": running,
        "max_total_tokens": per_request * max(running, 4, longest // 256),
        "context_length": max(8192, longest + 256),
        "chunked_prefill_size": 8192,
    }
    if set_up.configs.get("model_path") is _MAMBA:
        sizes["max_mamba_cache_size"] = state_slots_for(running)
    return {**sizes, **set_up.server}


def state_slots_for(running: int) -> int:
    return _STATE_SLOTS_PER_REQUEST * max(running, 2)


def drawn_traffic(running: int, seed: int) -> list[Request]:
    """Twice as many requests as may run, all queued before the first step, each within half of the mean lengths."""
    rng = random.Random(seed)

    def near(mean: int) -> int:
        return rng.randrange(mean // 2, mean * 3 // 2)

    prompts = [rng.choices(_TOKENS, k=near(PROMPT_TOKENS)) for _ in range(2 * max(running, 2))]
    return [Request(prompt, near(NEW_TOKENS)) for prompt in prompts]


def chat_traffic(running: int, seed: int) -> list[Request]:
    """Half as many clients again as may run, each of which sends three requests in turn. Lengths are log-normal."""
    rng, clients = random.Random(seed), max(running * 3 // 2, 2)

    def near(mean: int) -> int:
        return min(max(round(rng.lognormvariate(math.log(mean) - _CHAT_SIGMA**2 / 2, _CHAT_SIGMA)), 2), 6 * mean)

    return [
        Request(
            rng.choices(_TOKENS, k=near(CHAT_PROMPT_TOKENS)),
            near(CHAT_NEW_TOKENS),
            max_new_tokens=CHAT_ASKED_TOKENS,
            follows=index - clients if index >= clients else None,
        )
        for index in range(3 * clients)
    ]


def trace_traffic(trace: Trace, step_ms: float, seed: int) -> list[Request]:
    """Made-up tokens of the trace's lengths, the same wherever it says that two prompts share a block."""
    rng, requests = random.Random(seed), []
    blocks: dict[int, list[int]] = {}
    for index, (seconds, length, new) in enumerate(zip(trace.arrivals, trace.prompts, trace.outputs, strict=True)):
        prompt: list[int] = []
        for block in trace.prefixes[index].tolist() if trace.prefixes else ():
            if block not in blocks:
                blocks[block] = rng.choices(_TOKENS, k=trace.block_tokens)
            prompt += blocks[block]
        prompt = prompt[:length] + rng.choices(_TOKENS, k=max(int(length) - len(prompt), 0))
        asked = 0 if trace.caps is None else int(trace.caps[index])
        if asked == NO_LIMIT:
            asked = max(CHAT_ASKED_TOKENS, int(new) + 1)
        requests.append(Request(prompt, max(int(new), 1), int(seconds * 1e3 / step_ms), asked))
    return requests
