"""A model on some GPUs, as SGLang 1.0.1 would serve it. Every size is of one GPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusedpool.replay.models.families import Choices
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.parts import Storage
from fusedpool.replay.models.quantization import has_fp8_cache
from fusedpool.replay.models.weights import Weights
from fusedpool.replay.plan.choices import (
    Batches,
    attention_choices,
    default_batches,
    default_fraction,
    mxfp4_kernels,
    mxfp4_padding_bytes,
    sees_images,
)
from fusedpool.replay.plan.drafts import Drafts
from fusedpool.replay.plan.gpus import GB, Gpu

DRIVER_BYTES = 3 * GB // 2  # taken by the CUDA context and NCCL before SGLang measures the free memory
EFFICIENCY = 0.5  # the share of a data sheet's bandwidth and FLOPS that the clock counts on
DECODE_BATCH = 16  # the requests whose experts the clock's step reads

_MIB = 1 << 20
_IMAGE_CACHE_BYTES = 100 * _MIB
_SPARE_REQUESTS = 3  # for which SGLang keeps `request_bytes`, beside those that may run
_ROW_PADDING = 1024  # at most this many entries of a row of `req_to_token` lie beyond the context
_AITER_SHARE = 0.85  # SGLang multiplies the fraction by this on AITER, AMD's attention back end,
_AITER_CONTEXT = 8192  # if the context is longer than this.


def pool_bytes(unit_bytes: Mapping[str, int], capacities: Mapping[str, int]) -> dict[str, int]:
    """A unified pool is counted in full tokens."""
    return {name: size * unit_bytes["full" if name == "unified" else name] for name, size in capacities.items()}


@dataclass(frozen=True, kw_only=True)
class Server:
    """Fields left at None take SGLang's defaults. With DP attention, batch sizes are those of one group of GPUs."""

    model: Model
    weights: Weights
    tp: int = 1
    attn_dp: int = 1  # groups of GPUs, each with a scheduler, an attention and pools of its own
    ep: int = 1  # groups of GPUs, each with some of the experts
    gpu: Gpu | None = None
    drafts: Drafts | None = None
    window_pool: bool = True  # False keeps every token of the window layers, in the full pool.
    unified: bool = False
    context_length: int | None = None
    kv_cache_dtype: str | None = None
    mamba_ssm_dtype: str | None = None
    mem_fraction_static: float | None = None
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None

    is_priced = True  # What a token takes is always known, as it is not of a running server.

    def __str__(self) -> str:
        return f"{self.tp} x {self.gpu.name if self.gpu else 'GPU'}"

    @property
    def architecture(self) -> str:
        return self.model.architecture

    @property
    def kind(self) -> str:
        return self.model.kind if self.window_pool or self.model.num_layers["state"] else "dense"

    @property
    def attn_tp(self) -> int:
        """The GPUs that share one attention's heads."""
        return self.tp // self.attn_dp

    @property
    def schedulers(self) -> int:
        return self.attn_dp

    @property
    def context_tokens(self) -> int:
        return self.context_length or self.model.context_tokens

    @cached_property
    def refusal(self) -> str | None:
        """Why SGLang would not start on these GPUs, whatever their memory."""
        for option, groups in (("--attn-dp-size", self.attn_dp), ("--ep-size", self.ep)):
            if self.tp % groups:
                return f"--tp {self.tp} is not a multiple of {option} {groups}"
        if not all(heads.split(self.attn_tp) for heads in self.model.heads):
            heads = " and ".join(f"{heads.number} {heads.name}" for heads in self.model.heads)
            groups_of = f", in groups of {self.attn_tp}," if self.attn_dp > 1 else ""
            return f"--tp {self.tp}{groups_of} does not divide the model's {heads}"
        if cut := self.weights.uneven_cut(self.tp, self.attn_dp, self.ep):
            return f"SGLang refuses --tp {self.tp}: {cut}"
        if self.gpu and mxfp4_kernels(self.model, self.gpu) == "refused":
            return f"SGLang does not load MXFP4 weights on an {self.gpu.name}"
        return None

    # What SGLang chooses

    @cached_property
    def choices(self) -> Choices:
        return attention_choices(self.model, self._platform, self.tp)

    @property
    def page_size(self) -> int:
        return self.choices.page_sizes[0] if self.choices.page_sizes else 1

    @property
    def chunk_tokens(self) -> int:
        return self.chunked_prefill_size or default_batches(self.gpu, self.tp).chunk_tokens // self.attn_dp

    @property
    def graph_batch(self) -> int:
        """The largest decode batch that has a CUDA graph."""
        usual = self.choices.max_running or default_batches(self.gpu, self.tp).graph_requests
        return self.max_running_requests or max(usual // self.attn_dp, 1)

    @property
    def loses_window_pool(self) -> bool:
        """Whether the GPU's default attention back end may make SGLang do without the window pool."""
        if self.kind != "swa" or not self.model.architecture.startswith(("Gemma2", "Gemma3")):
            return False
        gemma3 = self.model.architecture.startswith("Gemma3")
        return self._platform in ("amd", "unknown") or (gemma3 and self._platform == "hopper")

    @property
    def aiter_cuts_fraction(self) -> bool:
        on_aiter = self.choices.backend == "aiter" and not self.loses_window_pool
        return on_aiter and self.context_tokens > _AITER_CONTEXT

    @cached_property
    def fraction(self) -> float:
        """--mem-fraction-static."""
        assert self.gpu
        batches = Batches(self.chunk_tokens, self.graph_batch)
        return self.mem_fraction_static or default_fraction(self.model, self.gpu, self.tp, self.attn_dp, batches)

    # What a token, a state slot and a running request take

    @property
    def stated_kv_dtype(self) -> str | None:
        """The flags state a family's own default too, since it varies with the GPU and the environment."""
        return self.kv_cache_dtype or self.choices.kv_dtype

    @property
    def kv_bits(self) -> int:
        return 8 * self.storage.kv_bytes

    @cached_property
    def storage(self) -> Storage:
        unread = self.model.family.layout in ("granite", "kimi")  # SGLang does not read their states' dtype.
        state_dtype = self.mamba_ssm_dtype or ("" if unread else self.model.config.get("mamba_ssm_dtype", ""))
        return Storage(
            platform=self._platform,
            kv_dtype=self.stated_kv_dtype or ("fp8" if has_fp8_cache(self.model) else "bf16"),
            state_bytes=2 if state_dtype in ("bfloat16", "float16") else 4,
            drafts=self.drafts is not None,
        )

    @cached_property
    def unit_bytes(self) -> dict[str, int]:
        """By pool: the bytes of a token, or for "state" of a slot."""
        units = self.model.cache_bytes(self.attn_tp, self.storage)
        units.pop("request", None)
        if self.drafts:
            for pool, size in self.drafts.token_bytes(self.model, self.attn_tp, self.storage).items():
                units[pool] += size
        if self.kind == "dense":
            units["full"] += units.pop("window", 0)
        return units

    def pool_bytes(self, capacities: Mapping[str, int]) -> dict[str, int]:
        return pool_bytes(self.unit_bytes, capacities)

    @property
    def request_bytes(self) -> int:
        """What each request that may run takes outside the pools, such as a row of `req_to_token` for the context."""
        size = 4 * (self.context_tokens + _ROW_PADDING)
        size += self.model.cache_bytes(self.attn_tp, self.storage).get("request", 0)
        if self.drafts:
            size += self.drafts.scratch_bytes(self.model, self.attn_tp, self.storage, unified=self.unified)
        return size

    # What is left for the pools

    @property
    def static_bytes(self) -> int:
        """For the weights and the pools."""
        assert self.gpu
        share = self.fraction * _AITER_SHARE if self.aiter_cuts_fraction else self.fraction
        static = int((self.gpu.mib * _MIB - DRIVER_BYTES) * share)
        return max(static - _IMAGE_CACHE_BYTES if sees_images(self.model) else static, 0)

    @property
    def padding_bytes(self) -> int:
        """What the kernels add to the weights."""
        return mxfp4_padding_bytes(self.model, self.gpu, self.tp, self.ep)

    @property
    def draft_bytes(self) -> int:
        return self.drafts.weights.bytes_per_gpu(self.tp, self.attn_dp) if self.drafts else 0

    @cached_property
    def weights_bytes(self) -> int:
        return self.weights.bytes_per_gpu(self.tp, self.attn_dp) + self.padding_bytes + self.draft_bytes

    @cached_property
    def free_bytes(self) -> int:
        """For the pools, beside the page or slot that pads each. Negative if the weights do not fit."""
        padding = self.pool_bytes({name: 1 if name == "state" else self.page_size for name in self.unit_bytes})
        requests = ((self.max_running_requests or 1) + _SPARE_REQUESTS) * self.request_bytes
        return self.static_bytes - self.weights_bytes - sum(padding.values()) - requests

    def holds(self, capacities: Mapping[str, int]) -> bool:
        return not self.refusal and sum(self.pool_bytes(capacities).values()) < self.free_bytes

    # For the replay, and for SGLang

    def clock(self) -> tuple[float, float] | None:
        """Milliseconds a step, to read the weights, and microseconds a token, to multiply by them."""
        if not self.gpu or not self.gpu.terabytes_per_second or not self.gpu.teraflops:
            return None
        bytes_read = self.weights.bytes_read(self.tp, self.attn_dp, DECODE_BATCH * self.attn_dp)
        step_ms = bytes_read / (self.gpu.terabytes_per_second * EFFICIENCY * 1e9)
        # All the GPUs work on the tokens of all the groups, so a group's token has the speed of one group.
        token_us = 2 * self.weights.params_used(self.attn_tp) / (self.gpu.teraflops * EFFICIENCY * 1e6)
        return float(math.ceil(step_ms)), float(math.ceil(token_us))

    def settings(self) -> dict[str, Any]:
        """The fields of a replay's `Config` that follow from the model and the GPUs."""
        settings: dict[str, Any] = {
            "model": self.kind,
            "page_size": self.page_size,
            "chunk_tokens": self.chunk_tokens,
            "context_tokens": self.context_tokens,
            "dp_attention": self.attn_dp > 1,
        }
        if self.model.window:
            settings["window"] = self.model.window
        if "state" in self.unit_bytes:
            settings["state_tokens"] = math.ceil(self.unit_bytes["state"] / self.unit_bytes["full"])
        if clock := self.clock():
            settings["step_ms"], settings["token_us"] = clock
        return settings

    def flags(self, capacities: Mapping[str, int]) -> list[str]:
        """Those that the sizes above rest on. Pools that these GPUs cannot hold get no share of them."""
        flags = [f"--tp-size {self.tp}"]
        if self.attn_dp > 1:
            flags.append(f"--attn-dp-size {self.attn_dp}")
        if self.ep > 1:
            flags.append(f"--ep-size {self.ep}")
        if self.gpu and self.holds(capacities):
            flags.append(f"--mem-fraction-static {self.fraction:g}")
        if self.stated_kv_dtype:
            flags.append(f"--kv-cache-dtype {self.stated_kv_dtype}")
        if self.mamba_ssm_dtype and self.model.has_ssm:
            flags.append(f"--mamba-ssm-dtype {self.mamba_ssm_dtype}")
        if self.loses_window_pool:
            flags.append("--attention-backend triton")
        if mxfp4_kernels(self.model, self.gpu) == "marlin":
            flags.append("--moe-runner-backend marlin")
        if self.kind != self.model.kind:
            flags.append("--disable-hybrid-swa-memory")
        return flags + self.drafts.flags() if self.drafts else flags

    @property
    def _platform(self) -> str:
        return self.gpu.platform if self.gpu else "unknown"
