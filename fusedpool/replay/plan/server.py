"""A model on some GPUs, as SGLang 1.0.1 would serve it. Every size is of one GPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusedpool.replay.config import Config
from fusedpool.replay.models.layers import LatentAttention
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.weights import Weights, quantization_of
from fusedpool.replay.plan.gpus import GB, Gpu

DRIVER_BYTES = 3 * GB // 2  # taken by the CUDA context and NCCL before SGLang measures the free memory
EFFICIENCY = 0.5  # the share of a data sheet's bandwidth and FLOPS that the clock counts on
DECODE_BATCH = 16  # the requests whose experts the clock's step reads
GRAPH_MIB = 2  # that SGLang keeps for CUDA graphs, for each request of the largest batch

_MIB = 1 << 20
_IMAGE_CACHE_BYTES = 100 * _MIB
_AITER_SHARE = 0.85  # SGLang multiplies the fraction by this on AMD's back end, for contexts over 8,192 tokens.


@dataclass(frozen=True, kw_only=True)
class Server:
    """Fields left at None take SGLang's defaults."""

    model: Model
    weights: Weights
    tp: int = 1
    gpu: Gpu | None = None
    window_pool: bool = True  # False keeps every token of the window layers, in the full pool.
    kv_cache_dtype: str | None = None
    mamba_ssm_dtype: str | None = None
    mem_fraction_static: float | None = None
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None

    @property
    def kind(self) -> str:
        return self.model.kind if self.window_pool or self.model.state else "dense"

    @cached_property
    def kv_bits(self) -> int:
        if self.kv_cache_dtype:
            return 8 if self.kv_cache_dtype.startswith("fp8") else 16
        quantization = quantization_of(self.model)
        scheme = quantization.values.get("kv_cache_scheme") if "quant_algo" in quantization else None
        listed = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return 8 if listed or quantization.get("kv_cache_quant_algo", "").upper() == "FP8" else 16

    @property
    def state_bits(self) -> int:
        # SGLang does not read Granite's from its config.
        granite = self.model.architecture == "GraniteMoeHybridForCausalLM"
        dtype = self.mamba_ssm_dtype or ("" if granite else self.model.config.get("mamba_ssm_dtype", ""))
        return 16 if dtype in ("bfloat16", "float16") else 32

    @property
    def unit_bytes(self) -> dict[str, int]:
        """By pool: the bytes of a token, or for "state" of a slot."""
        model = self.model
        per_layer = model.attention.token_values(self.tp) * self.kv_bits // 8
        if self.kind == "swa":
            return {"full": model.full_layers * per_layer, "window": model.window_layers * per_layer}
        units = {"full": (model.full_layers + model.window_layers) * per_layer}
        if model.state:
            units["state"] = model.state_layers * model.state.slot_bytes(self.tp, self.state_bits // 8)
        return units

    def pool_bytes(self, capacities: Mapping[str, int]) -> dict[str, int]:
        """A unified pool is counted in full tokens."""
        units = self.unit_bytes
        return {name: size * units.get(name, units["full"]) for name, size in capacities.items()}

    # What SGLang makes of the GPU

    @property
    def chunk_tokens(self) -> int:
        return self.chunked_prefill_size or self._defaults[0]

    @property
    def graph_batch(self) -> int:
        """The largest decode batch that has a CUDA graph."""
        return self.max_running_requests or self._defaults[1]

    @property
    def page_size(self) -> int:
        """On Blackwell, SGLang's back end for MLA changes a page of 16 tokens to one of 64."""
        latent = isinstance(self.model.attention, LatentAttention)
        return 64 if latent and self._platform == "blackwell" else Config.page_size

    @property
    def loses_window_pool(self) -> bool:
        """Whether the GPU's default attention back end may make SGLang do without the window pool."""
        if self.kind != "swa" or self.model.architecture in ("GptOssForCausalLM", "Olmo3ForCausalLM"):
            return False
        gemma3 = self.model.architecture.startswith("Gemma3")
        return self._platform in ("amd", "unknown") or (gemma3 and self._platform == "hopper")

    @property
    def on_aiter(self) -> bool:
        return self._platform == "amd" and not self.loses_window_pool

    @property
    def fraction(self) -> float:
        """--mem-fraction-static: what is not kept for activations and CUDA graphs."""
        assert self.gpu
        if self.mem_fraction_static:
            return self.mem_fraction_static
        latent = isinstance(self.model.attention, LatentAttention)
        graphs = GRAPH_MIB * self.graph_batch + (1536 if latent else 8 * _prefill_graphs(self.chunk_tokens))
        kept = 512 + 1.5 * max(self.chunk_tokens, 2048) + 128 * self.tp + graphs
        if self.gpu.mib > 60 * 1024:
            kept = max(kept, 10 * 1024)
        fraction = round(1 - kept / self.gpu.mib, 3)
        if self._sees_images:
            vision = self.model.config.section("vision_config")
            size = vision.count("num_hidden_layers", default=24) * vision.count("hidden_size", default=1024) ** 2
            fraction *= 0.95 * min(max(1.1 - 0.1 * size / (24 * 1024**2), 0.8), 1.05)
        return max(round(fraction, 3), 0)

    @property
    def static_bytes(self) -> int:
        """For the weights and the pools."""
        assert self.gpu
        static = (self.gpu.mib * _MIB - DRIVER_BYTES) * self.fraction * (_AITER_SHARE if self.on_aiter else 1)
        return max(int(static) - _IMAGE_CACHE_BYTES * self._sees_images, 0)

    @property
    def free_bytes(self) -> int:
        """For the pools, beside the page or slot that pads each. Negative if the weights do not fit."""
        padding = self.pool_bytes({name: 1 if name == "state" else self.page_size for name in self.unit_bytes})
        return self.static_bytes - self.weights.bytes_per_gpu(self.tp) - sum(padding.values())

    def holds(self, capacities: Mapping[str, int]) -> bool:
        return self.model.splits(self.tp) and sum(self.pool_bytes(capacities).values()) < self.free_bytes

    def clock(self) -> tuple[float, float] | None:
        """Milliseconds a step, to read the weights, and microseconds a token, to multiply by them."""
        if not self.gpu or not self.gpu.terabytes_per_second or not self.gpu.teraflops:
            return None
        step_ms = self.weights.bytes_read(self.tp, DECODE_BATCH) / (self.gpu.terabytes_per_second * EFFICIENCY * 1e9)
        token_us = 2 * self.weights.params_used(self.tp) / (self.gpu.teraflops * EFFICIENCY * 1e6)
        return float(math.ceil(step_ms)), float(math.ceil(token_us))

    def settings(self) -> dict[str, Any]:
        """The fields of a replay's `Config` that follow from the model and the GPUs."""
        units = self.unit_bytes
        settings: dict[str, Any] = {"model": self.kind, "page_size": self.page_size, "chunk_tokens": self.chunk_tokens}
        if self.model.window:
            settings["window"] = self.model.window
        if "state" in units:
            settings["state_tokens"] = math.ceil(units["state"] / units["full"])
        if clock := self.clock():
            settings["step_ms"], settings["token_us"] = clock
        return settings

    def __str__(self) -> str:
        return f"{self.tp} x {self.gpu.name if self.gpu else 'GPU'}"

    def flags(self, capacities: Mapping[str, int]) -> list[str]:
        """Those that the sizes above rest on. Pools that these GPUs cannot hold get no share of them."""
        flags = [f"--tp-size {self.tp}"]
        if self.gpu and self.holds(capacities):
            flags.append(f"--mem-fraction-static {self.fraction:g}")
        if self.kv_cache_dtype:
            flags.append(f"--kv-cache-dtype {self.kv_cache_dtype}")
        if self.mamba_ssm_dtype and self.model.state:
            flags.append(f"--mamba-ssm-dtype {self.mamba_ssm_dtype}")
        if self.loses_window_pool:
            flags.append("--attention-backend triton")
        if self.kind != self.model.kind:
            flags.append("--disable-hybrid-swa-memory")
        return flags

    @property
    def _sees_images(self) -> bool:
        """SGLang serves Gemma 3 as a text model, unless it is told otherwise."""
        return "vision_config" in self.model.config and not self.model.architecture.startswith("Gemma3")

    @property
    def _platform(self) -> str:
        return self.gpu.platform if self.gpu else "unknown"

    @property
    def _defaults(self) -> tuple[int, int]:
        """For `chunk_tokens` and `graph_batch`."""
        gb = self.gpu.mib / 1024 if self.gpu else 80
        if gb < 20:
            return 2048, 8
        if gb < 60:
            return 4096, 128 if self.tp < 4 else 160
        if gb < 160:
            return 8192, 256 if self.tp < 4 else 512
        return 16384, 512


def _prefill_graphs(chunk_tokens: int) -> int:
    """How many SGLang captures: 42 up to 2,048 tokens, then one each 256, and from 4,096 one each 512."""
    return 42 + (min(chunk_tokens, 4096) - 2048) // 256 + max(chunk_tokens - 4096, 0) // 512
