"""A model on some GPUs, as SGLang 1.0.1 would serve it. Every size is of one GPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusedpool.replay.config import Config
from fusedpool.replay.models.families import Choices
from fusedpool.replay.models.layers import Storage
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.weights import Weights, quantization_of
from fusedpool.replay.plan.gpus import GB, Gpu

DRIVER_BYTES = 3 * GB // 2  # taken by the CUDA context and NCCL before SGLang measures the free memory
EFFICIENCY = 0.5  # the share of a data sheet's bandwidth and FLOPS that the clock counts on
DECODE_BATCH = 16  # the requests whose experts the clock's step reads
GRAPH_MIB = 2  # that SGLang keeps for CUDA graphs, for each request of the largest batch

_MIB = 1 << 20
_IMAGE_CACHE_BYTES = 100 * _MIB
_SPARE_REQUESTS = 3  # for which SGLang keeps `request_bytes`, beside those that may run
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
        return self.model.kind if self.window_pool or self.model.state_layers else "dense"

    @property
    def choices(self) -> Choices:
        """What SGLang chooses for the model's family on this kind of GPU."""
        return self.model.family.choices.get(self._platform, Choices())

    @property
    def stated_kv_dtype(self) -> str | None:
        """The flags state a family's own default too, since it varies with the GPU and the environment."""
        return self.kv_cache_dtype or self.choices.kv_dtype

    @cached_property
    def kv_bits(self) -> int:
        if self.stated_kv_dtype:
            return 8 if self.stated_kv_dtype.startswith("fp8") else 16
        quantization = quantization_of(self.model)
        scheme = quantization.values.get("kv_cache_scheme") if "quant_algo" in quantization else None
        listed = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return 8 if listed or quantization.get("kv_cache_quant_algo", "").upper() == "FP8" else 16

    @property
    def state_bits(self) -> int:
        unread = self.model.family.layout in ("granite", "kimi")  # SGLang does not read theirs from the config.
        dtype = self.mamba_ssm_dtype or ("" if unread else self.model.config.get("mamba_ssm_dtype", ""))
        return 16 if dtype in ("bfloat16", "float16") else 32

    @property
    def storage(self) -> Storage:
        kv_dtype = self.stated_kv_dtype or ("fp8" if self.kv_bits == 8 else "bf16")
        return Storage(platform=self._platform, kv_dtype=kv_dtype, state_bytes=self.state_bits // 8)

    @property
    def request_bytes(self) -> int:
        """What the model keeps outside the pools for each request that may run."""
        return self.model.cache_bytes(self.tp, self.storage).get("request", 0)

    @property
    def unit_bytes(self) -> dict[str, int]:
        """By pool: the bytes of a token, or for "state" of a slot."""
        units = self.model.cache_bytes(self.tp, self.storage)
        units.pop("request", None)
        if self.kind == "dense":
            units["full"] += units.pop("window", 0)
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
        return self.max_running_requests or self.choices.max_running or self._defaults[1]

    @property
    def page_size(self) -> int:
        return self.choices.page_sizes[0] if self.choices.page_sizes else Config.page_size

    @property
    def loses_window_pool(self) -> bool:
        """Whether the GPU's default attention back end may make SGLang do without the window pool."""
        if self.kind != "swa" or not self.model.architecture.startswith(("Gemma2", "Gemma3")):
            return False
        gemma3 = self.model.architecture.startswith("Gemma3")
        return self._platform in ("amd", "unknown") or (gemma3 and self._platform == "hopper")

    @property
    def on_aiter(self) -> bool:
        return self._platform == "amd" and not self.loses_window_pool and not self.choices.backend

    @property
    def fraction(self) -> float:
        """--mem-fraction-static: what is not kept for activations and CUDA graphs."""
        assert self.gpu
        if self.mem_fraction_static:
            return self.mem_fraction_static
        graphs = GRAPH_MIB * self.graph_batch + (1536 if self.model.latent else 8 * _prefill_graphs(self.chunk_tokens))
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
        requests = (self.graph_batch + _SPARE_REQUESTS) * self.request_bytes
        return self.static_bytes - self.weights.bytes_per_gpu(self.tp) - sum(padding.values()) - requests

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
        if self.stated_kv_dtype:
            flags.append(f"--kv-cache-dtype {self.stated_kv_dtype}")
        if self.mamba_ssm_dtype and self.model.state:
            flags.append(f"--mamba-ssm-dtype {self.mamba_ssm_dtype}")
        if self.loses_window_pool:
            flags.append("--attention-backend triton")
        if self.kind != self.model.kind:
            flags.append("--disable-hybrid-swa-memory")
        return flags

    @property
    def _sees_images(self) -> bool:
        return "vision_config" in self.model.config and not self.model.family.text_only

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
