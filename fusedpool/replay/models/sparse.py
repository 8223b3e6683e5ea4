"""Attention that reads only some of a request's tokens, or summaries of them: its caches, and its weights.

An indexer chooses what to read. It scores a small key of its own, of which every GPU keeps a copy.
"""

from dataclasses import dataclass

from fusedpool.kernels.layout import cdiv
from fusedpool.replay.models.layers import LatentAttention, Storage, Weight, projection

V4_PAGE_TOKENS = 256
V4_HEAD_DIM, V4_ROPE_DIM, INDEX_HEAD_DIM = 512, 64, 128  # SGLang's kernels take no others.

_V4_ROW_BYTES = 584  # 448 values in FP8, 8 bytes for their scales, and 64 RoPE values in bfloat16
_V4_PAGE_ALIGNMENT = 576  # bytes


def _scaled_fp8_bytes(values: int) -> int:
    """FP8 values, with a float32 scale for each 128."""
    return values + 4 * (values // 128)


def _v4_page_bytes(rows: int) -> int:
    return cdiv(rows * _V4_ROW_BYTES, _V4_PAGE_ALIGNMENT) * _V4_PAGE_ALIGNMENT


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(LatentAttention):
    """DSA's MLA. Its FP8 cache has scales and a RoPE part in bfloat16, except in Blackwell's and AMD's kernels."""

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        if storage.kv_bytes == 1 and storage.platform not in ("blackwell", "amd"):
            return {"full": _scaled_fp8_bytes(self.kv_rank) + 2 * self.rope_dim}
        return super().cache_bytes(tp, storage)


@dataclass(frozen=True, kw_only=True)
class TokenIndexer:
    """DeepSeek's indexer. Its keys are always in FP8."""

    heads: int
    head_dim: int
    q_rank: int
    ratio: int = 1  # tokens to a key

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        return {"full": _scaled_fp8_bytes(self.head_dim) / self.ratio}

    def splits(self, tp: int) -> bool:
        return True

    def weights(self, hidden: int) -> list[Weight]:
        weights = [
            Weight("self_attn.indexer.wq_b", self.q_rank * self.heads * self.head_dim, 1),
            Weight("self_attn.indexer.weights_proj", hidden * self.heads, 1, quantized=False),
        ]
        if self.ratio == 1:  # Otherwise a Compressor makes the keys.
            weights.append(Weight("self_attn.indexer.wk", hidden * self.head_dim, 1))
        return weights


@dataclass(frozen=True, kw_only=True)
class BlockIndexer:
    """MiniMax-M3's indexer: one key for each token and, in some layers, one value."""

    heads: int
    head_dim: int
    has_value: bool

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        in_fp8 = storage.kv_dtype == "fp8_e4m3" and storage.platform in ("hopper", "blackwell")
        return {"full": (2 if self.has_value else 1) * self.head_dim * (1 if in_fp8 else 2)}

    def splits(self, tp: int) -> bool:
        return True

    def weights(self, hidden: int) -> list[Weight]:
        width = self.heads * self.head_dim
        weights = [
            projection("self_attn.index_q_proj", hidden, width, self.heads),
            Weight("self_attn.index_k_proj", hidden * self.head_dim, 1),
        ]
        if self.has_value:
            weights.append(Weight("self_attn.index_v_proj", hidden * self.head_dim, 1))
            weights.append(projection("self_attn.index_o_proj", hidden, width, self.heads))
        return weights


@dataclass(frozen=True, kw_only=True)
class SharedWindowAttention:
    """DeepSeek-V4's attention: one row for all heads and each token of the window, copied to every GPU."""

    heads: int
    q_rank: int
    output_groups: int
    output_rank: int
    streams: int  # of the residual, which the layer mixes before its attention and before its experts

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        return {"window": _v4_page_bytes(V4_PAGE_TOKENS) / V4_PAGE_TOKENS}

    def splits(self, tp: int) -> bool:
        return self.heads % tp == 0 and self.output_groups % tp == 0

    def weights(self, hidden: int) -> list[Weight]:
        return [
            Weight("self_attn.wq_a", hidden * self.q_rank, 1),
            Weight("self_attn.wkv", hidden * V4_HEAD_DIM, 1),
            projection("self_attn.wq_b", self.q_rank, self.heads * V4_HEAD_DIM),
            # SGLang keeps this one in 16 bits on most GPUs.
            Weight("self_attn.wo_a", self.heads * V4_HEAD_DIM * self.output_rank, quantized=False),
            projection("self_attn.wo_b", hidden, self.output_groups * self.output_rank),
            Weight("hc_fn", 2 * (2 + self.streams) * self.streams**2 * hidden, 1, quantized=False),
        ]

    def __str__(self) -> str:
        return f"{self.heads} attention heads in {self.output_groups} groups"


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """DeepSeek-V4 sums up each `ratio` tokens, 4 or 128, in one row of the full pool or in one key of an indexer.

    Tokens that wait to be summed up lie in a buffer, as float32 values and scores. At a ratio of 4, two summaries
    overlap, and there is a buffer for each page of the window pool. At 128 there is one for each running request.
    """

    ratio: int
    head_dim: int = V4_HEAD_DIM
    for_indexer: bool = False

    @property
    def _width(self) -> int:
        """The values and scores that it makes of a token."""
        return (4 if self.ratio == 4 else 2) * self.head_dim

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        waiting = (8 if self.ratio == 4 else 128) * (2 if storage.drafts else 1)
        buffer = waiting * self._width * 4
        sizes = {"window": buffer / V4_PAGE_TOKENS} if self.ratio == 4 else {"request": float(buffer)}
        if not self.for_indexer:
            sizes["full"] = _v4_page_bytes(V4_PAGE_TOKENS // self.ratio) / V4_PAGE_TOKENS
        return sizes

    def splits(self, tp: int) -> bool:
        return True

    def weights(self, hidden: int) -> list[Weight]:
        owner = "self_attn.indexer" if self.for_indexer else "self_attn"
        return [Weight(f"{owner}.compressor.wkv_gate", hidden * self._width, 1, quantized=False)]
