"""A running SGLang server, read from its saved `/server_info` or its start-up log: the pools that it really got.

Every size is that of one scheduler on one GPU. Either file is read into the same two sets of fields: the server's
arguments, and its sizes under the names that the log gives them.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fusedpool.admission.flat import DP_ATTENTION_SCALE
from fusedpool.kernels.layout import cdiv
from fusedpool.replay.config import MAX_POOL_TOKENS, MAX_STATE_SLOTS, MAX_TABLE_ENTRIES, Config, Sizes, choose_sizes
from fusedpool.replay.models.fields import Fields
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.weights import Weights
from fusedpool.replay.plan.gpus import GB
from fusedpool.replay.plan.server import Server, pool_bytes
from fusedpool.replay.trace import MAX_TOKENS, ReplayError, Trace
from fusedpool.replay.traces.lines import Lines

MAX_INFO_LINES = 1 << 16  # of a /server_info that is indented
_ROUNDING_GB = 0.02  # the most that the log's two figures for a pool can be out, in the old split and in a new one
_LEAST_PRICED_GB = 1  # A smaller pool's figures are too coarse to show what a token takes.

_ARGUMENTS = "server_args={"
# Lines whose `name=number` and `name: number` pairs are sizes. Of two with the same name, the later is final.
_SIZES = re.compile(
    r"(?:max_total_num_tokens=\d+, chunked_prefill_size=.*context_len=\d+,|Use sliding window memory pool\."
    r"|Post-capture KV sizing: full|Mamba Cache is allocated|DSV4 pool sizes).*"
)
_V4_WINDOW = re.compile(r"(?<=DSV4 pool sizes: )full=\d+, swa=(\d+)")
_PAIR = re.compile(r"(\w+)(?:=|: )(-?\d{1,18})\b(?!\.\d)")
_POOL = re.compile(r"(Mamba|SWA KV|KV) Cache is allocated\.[^\d\n]*(?:.*#tokens)?: (\d+),(.*)")
_ARENA = re.compile(r"KVArena allocated: total_bytes=.*\(=(\d+) B\)")
_BAND = re.compile(r"band '(\w+)': grow=\w+, entry_bytes=(\d+)")
_START_UP = re.compile("|".join([re.escape(_ARGUMENTS), *(line.pattern for line in (_SIZES, _POOL, _ARENA, _BAND))]))


@dataclass(frozen=True, kw_only=True)
class RunningServer:
    arguments: Fields  # SGLang's, as it resolved them
    architecture: str  # the model's path
    tp: int
    attn_dp: int
    schedulers: int  # Each has pools of its own, and a share of the requests.
    sizes: dict[str, int]  # by pool: tokens, or for "state" slots
    unit_bytes: dict[str, int]  # by pool, where the file shows it
    page_size: int
    context_tokens: int
    chunk_tokens: int
    max_running: int
    window: int | None  # Only /server_info gives it.

    @property
    def replayed_sizes(self) -> dict[str, int]:
        """Without a prefix cache a request takes just one state slot, and `max_running` allows for that already."""
        if self.arguments.get("disable_radix_cache", False):
            return {name: size for name, size in self.sizes.items() if name != "state"}
        return self.sizes

    @property
    def windowed(self) -> bool:
        return "window" in (self.unit_bytes if "unified" in self.sizes else self.sizes)

    @property
    def host_tokens(self) -> int | None:
        """The hierarchical cache's size. None if that is in GB, and the file does not show what a token takes."""
        arguments = self.arguments
        is_buffer = arguments.get("hicache_host_memory_mode", "") == "buffer_only"
        if is_buffer or not arguments.get("enable_hierarchical_cache", False):
            return 0
        ratio = self._amount("hicache_ratio", 2.0)
        if size_gb := self._amount("hicache_size", 0.0):
            if not self.is_priced:
                return None
            ratio = size_gb * 1e9 / sum(self.pool_bytes(self.replayed_sizes).values())
        return int(min(ratio * next(iter(self.sizes.values())), MAX_POOL_TOKENS))

    @property
    def _conservativeness(self) -> float:
        """As it was given. The file has it as SGLang has scaled it."""
        scale = DP_ATTENTION_SCALE if self.attn_dp > 1 else 1.0
        return self._amount("schedule_conservativeness", scale) / scale

    def _amount(self, name: str, default: float) -> float:
        if not 0 <= (value := self.arguments.get(name, default)) < math.inf:
            raise self.arguments.error(f"{name} must be 0 or more, not {value}")
        return value

    def with_model(self, model: Model) -> "RunningServer":
        """With the model's window and, where the file does not show it, what a token takes."""
        arguments, kv_dtype = self.arguments, self.arguments.get("kv_cache_dtype", "auto")
        pools = self.sizes.keys() - {"unified"}
        configured = Server(
            model=model,
            weights=Weights("", []),
            tp=max(self.tp // self.attn_dp, 1),
            window_pool=self.windowed,
            kv_cache_dtype=None if kv_dtype == "auto" else kv_dtype,
            mamba_ssm_dtype=arguments.get("mamba_ssm_dtype", "") or None,
        )
        if pools and pools != configured.unit_bytes.keys():
            raise arguments.error(f"the server's pools are not those of {model.config.path}; give its own config")
        # The config does not show what drafts, other dtypes and other kinds of parallelism make of a token.
        is_plain = (
            "speculative_algorithm" not in arguments
            and kv_dtype in ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
            and arguments.get("dtype", "auto") not in ("float", "float32")
            and all(arguments.count(name, default=1) == 1 for name in ("pp_size", "dcp_size", "attn_cp_size"))
        )
        unit_bytes = configured.unit_bytes if is_plain and not self.is_priced else self.unit_bytes
        return replace(self, window=model.window, unit_bytes=unit_bytes)

    @property
    def is_priced(self) -> bool:
        """Whether it is known what a token or a slot takes in each pool."""
        return all(("full" if name == "unified" else name) in self.unit_bytes for name in self.replayed_sizes)

    def pool_bytes(self, capacities: Mapping[str, int]) -> dict[str, int]:
        return pool_bytes(self.unit_bytes, capacities)

    @property
    def free_bytes(self) -> int:
        """What the pools take now, less the most that the log's rounding can add to it."""
        return int(sum(self.pool_bytes(self.replayed_sizes).values()) - len(self.sizes) * _ROUNDING_GB * GB)

    def holds(self, capacities: Mapping[str, int]) -> bool:
        return sum(self.pool_bytes(capacities).values()) <= self.free_bytes

    def flags(self, capacities: Mapping[str, int]) -> list[str]:
        """None beside those for the pools, since the server keeps its others."""
        return []

    def replay_sizes(self, trace: Trace, config: Config) -> Sizes:
        """The server's own, with its limit on running requests even where the trace has fewer."""
        sizes = choose_sizes(trace, replace(config, full_tokens=next(iter(self.sizes.values())), max_running=None))
        max_running = min(config.max_running or self.max_running, MAX_TABLE_ENTRIES // sizes.max_len)
        return replace(sizes, capacities=self.replayed_sizes, max_running=max_running)

    def settings(self) -> dict[str, Any]:
        """The fields of a replay's `Config` that the file gives."""
        arguments, sizes, units = self.arguments, self.replayed_sizes, self.unit_bytes
        unified = "unified" in sizes
        stateful, windowed = unified or "state" in sizes, self.windowed
        settings = {
            "model": ("mamba-swa" if windowed else "mamba") if stateful else ("swa" if windowed else "dense"),
            "unified": unified,
            "page_size": self.page_size,
            "context_tokens": self.context_tokens,
            "chunk_tokens": self.chunk_tokens,
            "max_running": self.max_running,
            "policy": "eager" if arguments.get("mamba_radix_cache_strategy", "") == "extra_buffer" else "lazy",
            "conservativeness": self._conservativeness,
            "dp_attention": self.attn_dp > 1,
            "host_tokens": self.host_tokens or 0,
        }
        if self.window:
            settings["window"] = self.window
        if unified:
            settings["state_tokens"] = cdiv(units["state"], units["full"])
        if arguments.get("disable_radix_cache", False):
            settings["prefix_cache"] = settings["has_radix_cache"] = False
        if "speculative_algorithm" in arguments:  # SGLang counts the token that is certain among its draft tokens.
            settings["draft_tokens"] = arguments.count("speculative_num_draft_tokens", most=257) - 1
        return settings


def read_running_server(path: str) -> RunningServer:
    file = Lines(path)
    try:
        lines = iter(file)
        first = list(islice(lines, MAX_INFO_LINES))
        logged = "".join(filter(_START_UP.search, chain(first, lines)))
    except (OSError, EOFError, ValueError) as error:
        raise ReplayError(f"cannot read {file.name}: {getattr(error, 'strerror', None) or error}") from None
    nothing = Fields(Path(file.name), {})
    return _from_log(nothing, logged) if logged else _from_info(nothing, "".join(first))


def _from_log(file: Fields, logged: str) -> RunningServer:
    _, *start_ups = logged.split(_ARGUMENTS)
    if not start_ups:
        raise file.error("the line that begins with server_args= is missing; give the log from the server's start")
    first_line, _, last = start_ups[-1].partition("\n")
    last = _V4_WINDOW.sub(r"\g<0> swa_layer_tokens=\1", last)
    sizes = {name: int(number) for line in _SIZES.findall(last) for name, number in _PAIR.findall(line)}
    if "context_len" not in sizes:
        raise file.error("the last start-up has no line with max_total_num_tokens=; the server had not sized its pools")
    if len(start_ups) > 1:
        warnings.warn(f"{file.path} holds {len(start_ups)} start-ups; planning from the last", stacklevel=2)
    # Only plain values are needed, and others may not be Python literals.
    pairs = re.findall(r"'(\w+)': (None|True|False|-?\d{1,18}(?:\.\d{1,20})?(?:e-\d\d)?|'[^'\\]*')(?=[,}])", first_line)
    arguments = Fields(file.path, {name: ast.literal_eval(value) for name, value in reversed(pairs)})
    unit_bytes = {}
    for kind, count, rest in _POOL.findall(last):
        if kind == "SWA KV":
            sizes.setdefault("swa_layer_tokens", int(count))
        total_gb = sum(map(float, re.findall(r"size: (\d+\.\d+) ?GB", rest)))
        # A draft's pools are logged in the same words as the model's.
        if total_gb >= _LEAST_PRICED_GB and int(count) and "speculative_algorithm" not in arguments:
            unit_bytes[{"Mamba": "state", "SWA KV": "window", "KV": "full"}[kind]] = round(total_gb * GB / int(count))
    for band, size in _BAND.findall(last):
        unit_bytes[{"full": "full", "mamba": "state"}.get(band, "window")] = int(size)
    if (arenas := _ARENA.findall(last)) and unit_bytes.keys() >= {"full", "state"}:
        sizes["unified_tokens"] = int(arenas[-1]) // max(unit_bytes["full"], 1)
    return _server(arguments, Fields(file.path, sizes), unit_bytes)


def _from_info(file: Fields, text: str) -> RunningServer:
    advice = "give the JSON that SGLang serves at /server_info, or its start-up log at --log-level info"
    start = text.find("{")  # after any headers that curl has saved
    if start < 0:
        raise file.error(f"there are no pool sizes in it; {advice}")
    try:
        info = Fields(file.path, json.loads(text[start:]))
    except (ValueError, RecursionError) as error:
        raise file.error(f"it is not JSON ({error}), and no start-up is logged in it; {advice}") from None
    states: list[Any] = info.get("internal_states", [])
    if not states or not isinstance(states[0], dict):
        raise file.error(f"it has no internal_states; {advice}")
    # A scheduler's own state has what it worked out after the arguments were resolved.
    state = Fields(file.path, states[0]).over(info.values)
    memory = state.section("memory_usage")
    windows = list(memory.section("token_capacity_window").values)
    if len(windows) > 1 and "speculative_algorithm" not in state:  # A draft model may have a window of its own.
        raise file.error(f"the server has {len(windows)} window pools, and the replay has only one")
    if "token_capacity_swa" not in memory.values:
        raise file.error("memory_usage does not say whether there is a window pool; it takes SGLang 1.0 or later")
    sizes = {
        "max_total_num_tokens": memory.count("token_capacity"),
        "swa_layer_tokens": memory.values["token_capacity_swa"],
        "max_mamba_cache_size": state.values.get("max_mamba_cache_size"),
        "max_running_requests": state.count("effective_max_running_requests_per_dp"),
        "chunked_prefill_size": state.values.get("chunked_prefill_size"),
        "context_len": state.count("context_length", "max_req_len"),
    }
    if len(windows) == 1 and (named := re.fullmatch(r"window_(\d{1,9})", windows[0])):
        sizes["window"] = 2 * cdiv(int(named[1]), 2)  # Most models leave the newest token out of an even window.
    return _server(state, Fields(file.path, sizes), {})


def _server(arguments: Fields, got: Fields, unit_bytes: dict[str, int]) -> RunningServer:
    if arguments.get("disaggregation_mode", "null") != "null":
        raise got.error("this server only prefills or only decodes, and the replay is of one that does both")
    page_size, attn_dp = arguments.count("page_size", most=65536), arguments.count("attn_dp_size", default=1)
    sizes = _pool_sizes(arguments, got, page_size)
    context_tokens = got.count("context_len")
    # SGLang keeps two pages of the pool back from the longest request.
    longest = next(iter(sizes.values())) - 2 * page_size
    if longest < context_tokens:
        cause = f"the server's pool holds a request of only {longest:,} tokens, which is less than its context"
        warnings.warn(f"{cause}; planning for that length", stacklevel=2)
    max_running = got.count("max_running_requests")
    if "state" in sizes and not arguments.get("disable_radix_cache", False):
        # Stock's limit comes from the slots. The replay works that out for each side, so it starts from the one asked.
        asked = arguments.count("max_running_requests", default=0, least=0) // attn_dp
        graphs = arguments.section("cuda_graph_config").section("decode").count("max_bs", default=0, least=0)
        max_running = max(max_running, asked or graphs or arguments.count("max_bs", default=0, least=0))
    chunk_tokens = got.count("chunked_prefill_size", default=-1, least=-1, most=MAX_TOKENS)
    return RunningServer(
        arguments=arguments,
        architecture=arguments.get("model_path", "a model"),
        tp=arguments.count("tp_size", default=1),
        attn_dp=attn_dp,
        schedulers=attn_dp * arguments.count("dp_size", default=1),
        sizes=sizes,
        unit_bytes=unit_bytes,
        page_size=page_size,
        context_tokens=min(context_tokens, longest),
        chunk_tokens=chunk_tokens if chunk_tokens > 0 else min(context_tokens, MAX_TOKENS),
        max_running=max_running,
        window=got.count("window", most=MAX_TOKENS) if "window" in got else None,
    )


def _pool_sizes(arguments: Fields, got: Fields, page_size: int) -> dict[str, int]:
    def tokens(name: str) -> int:
        return got.count(name, least=3 * page_size, most=MAX_POOL_TOKENS) // page_size * page_size

    if arguments.get("enable_unified_memory", False):
        if "unified_tokens" not in got:
            raise got.error(
                "a unified pool is read only from the start-up log of a model with state slots: /server_info does not "
                "give its size, and the replay has no other kind"
            )
        return {"unified": tokens("unified_tokens")}
    sizes = {"full": tokens("max_total_num_tokens")}
    if got.count("swa_layer_tokens", default=0, least=0):
        sizes["window"] = tokens("swa_layer_tokens")
    if "max_mamba_cache_size" in got or arguments.get("uses_mamba_radix_cache", False):
        sizes["state"] = got.count("max_mamba_cache_size", most=MAX_STATE_SLOTS)
    return sizes
