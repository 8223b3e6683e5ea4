"""The kinds of attention and state: what each keeps for a request on one of `tp` GPUs, and its weights.

Norms, biases and convolutions are left out of the weights. They are about a thousandth of them.
"""

from dataclasses import dataclass
from typing import Protocol

CONV_BYTES = 2  # SGLang keeps the convolution's inputs in bfloat16.


@dataclass(frozen=True)
class Weight:
    """One projection. A quantized checkpoint may pack some of a module's projections and not others."""

    module: str  # as checkpoints name it within a layer; `experts.0` stands for all the routed experts
    params: int
    most_shards: int | None = None  # More GPUs than this hold copies.
    used: float = 1.0  # the chance that a token uses any one parameter
    quantized: bool = True  # whether a quantized checkpoint packs it, unless its config says not to
    width: int = 0  # the side of the matrix that the GPUs divide, where that may cut a quantization block
    experts: int = 0  # how many routed experts it stands for
    bits: float | None = None  # for a parameter, where the config sets it apart from the rest of the checkpoint


def projection(module: str, depth: int, width: int, most_shards: int | None = None) -> Weight:
    """A matrix of `depth` by `width`, of which each GPU holds a part of the width."""
    return Weight(module, depth * width, most_shards, width=width)


def mlp_weights(module: str, hidden: int, width: int, matrices: int = 3) -> list[Weight]:
    """An MLP's projections: down, up and, in most models, a gate."""
    return [projection(f"{module}.{name}", hidden, width) for name in ("down_proj", "up_proj", "gate_proj")[:matrices]]


@dataclass(frozen=True, kw_only=True)
class Storage:
    """The settings of a server that decide how many bytes its caches take."""

    platform: str  # the kind of GPU
    kv_dtype: str  # as --kv-cache-dtype names it
    state_bytes: int  # of one value of a state
    drafts: bool = False  # whether the server speculates

    @property
    def kv_bytes(self) -> int:
        return 1 if self.kv_dtype.startswith("fp8") else 2


class Mixer(Protocol):
    """A part of a layer that mixes a token with earlier ones, and so keeps something of them."""

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        """The bytes of a token in the "full" or the "window" pool, of a "state" slot, or of a running "request"."""

    def splits(self, tp: int) -> bool:
        """Whether SGLang can share its heads among `tp` GPUs."""

    def weights(self, hidden: int) -> list[Weight]: ...


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    """A key and a value for each KV head. The heads are dealt out to the GPUs, at least one each."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    pool: str = "full"
    gated: bool = False  # The query projection also makes a gate for the output.
    copies_heads: bool = True  # whether several GPUs can hold the same KV head

    def heads_on_gpu(self, tp: int) -> int:
        return max(self.kv_heads // tp, 1)

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        return {self.pool: self.heads_on_gpu(tp) * (self.head_dim + self.value_dim) * storage.kv_bytes}

    def splits(self, tp: int) -> bool:
        if tp > self.kv_heads and not self.copies_heads:
            return False
        return self.heads % tp == 0 and max(self.kv_heads, tp) % min(self.kv_heads, tp) == 0

    def weights(self, hidden: int) -> list[Weight]:
        return [
            projection("self_attn.q_proj", hidden, (1 + self.gated) * self.heads * self.head_dim),
            projection("self_attn.k_proj", hidden, self.kv_heads * self.head_dim, self.kv_heads),
            projection("self_attn.v_proj", hidden, self.kv_heads * self.value_dim, self.kv_heads),
            projection("self_attn.o_proj", hidden, self.heads * self.value_dim),
        ]

    def __str__(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """MLA: one compressed vector for all heads, of which every GPU keeps a copy."""

    heads: int
    q_rank: int  # 0 if queries are not compressed
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    gated: bool = False  # A projection of its own makes a gate for the output.

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        return {"full": (self.kv_rank + self.rope_dim) * storage.kv_bytes}

    def splits(self, tp: int) -> bool:
        return self.heads % tp == 0

    def weights(self, hidden: int) -> list[Weight]:
        queries = "self_attn.q_b_proj" if self.q_rank else "self_attn.q_proj"
        gate = [projection("self_attn.g_proj", hidden, self.heads * self.value_dim)] if self.gated else []
        return [
            *gate,
            Weight("self_attn.q_a_proj", hidden * self.q_rank, 1),
            Weight("self_attn.kv_a_proj_with_mqa", hidden * (self.kv_rank + self.rope_dim), 1),
            projection(queries, self.q_rank or hidden, self.heads * (self.nope_dim + self.rope_dim)),
            projection("self_attn.kv_b_proj", self.kv_rank, self.heads * (self.nope_dim + self.value_dim)),
            projection("self_attn.o_proj", hidden, self.heads * self.value_dim),
        ]

    def __str__(self) -> str:
        return f"{self.heads} attention heads"


@dataclass(frozen=True, kw_only=True)
class StateSpace:
    """Mamba-2, or gated delta, whose key heads are the groups: a matrix for each head, and a convolution's inputs."""

    module: str
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        channels = self.heads // tp * self.head_dim
        conv_channels = channels + 2 * max(self.groups // tp, 1) * self.state_size
        conv_bytes = conv_channels * (self.conv_kernel - 1) * CONV_BYTES
        return {"state": channels * self.state_size * storage.state_bytes + conv_bytes}

    def splits(self, tp: int) -> bool:
        return self.heads % tp == 0 and (self.groups % tp == 0 or self.groups == 1)

    def weights(self, hidden: int) -> list[Weight]:
        channels = self.heads * self.head_dim
        return [
            Weight(f"{self.module}.in_proj", hidden * (2 * channels + 2 * self.groups * self.state_size + self.heads)),
            projection(f"{self.module}.out_proj", hidden, channels),
        ]

    def __str__(self) -> str:
        return f"{self.heads} state heads in {self.groups} groups"


@dataclass(frozen=True, kw_only=True)
class KimiDelta(StateSpace):
    """KDA: the state of gated delta with a group for each head, and gates for each channel."""

    full_rank_gate: bool  # whether the output's gate is one matrix, and not two narrow ones

    def weights(self, hidden: int) -> list[Weight]:
        channels = self.heads * self.head_dim
        weights = [projection(f"{self.module}.{name}_proj", hidden, channels) for name in "qkvo"]
        weights.append(Weight(f"{self.module}.b_proj", hidden * self.heads))
        if self.full_rank_gate:
            weights.append(projection(f"{self.module}.g_proj", hidden, channels))
        for gate in "f" if self.full_rank_gate else "fg":
            weights.append(Weight(f"{self.module}.{gate}_a_proj", hidden * self.head_dim, 1))
            weights.append(projection(f"{self.module}.{gate}_b_proj", self.head_dim, channels))
        return weights


@dataclass(frozen=True, kw_only=True)
class Convolutions:
    """Inkling's state: the last inputs of short convolutions on keys, on values, and on two outputs of the layer.

    SGLang gives every layer room for the keys and values of both kinds of attention.
    """

    attentions: tuple[GroupedAttention, ...]
    hidden: int
    conv_kernel: int

    def cache_bytes(self, tp: int, storage: Storage) -> dict[str, float]:
        keys = sum(attention.heads_on_gpu(tp) * attention.head_dim for attention in self.attentions)
        return {"state": 2 * (keys + self.hidden) * (self.conv_kernel - 1) * CONV_BYTES}

    def splits(self, tp: int) -> bool:
        return True

    def weights(self, hidden: int) -> list[Weight]:
        return []


def expert_weights(module: str, hidden: int, width: int, each: int, count: int, per_token: int) -> list[Weight]:
    """The router, and `count` experts of `each` parameters."""
    return [
        Weight(f"{module}.gate", hidden * count, 1, quantized=False),
        Weight(
            f"{module}.experts.0.down_proj", each * count, used=min(per_token / count, 1), width=width, experts=count
        ),
    ]
