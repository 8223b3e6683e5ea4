"""The kinds of layer: what each keeps for a request on one of `tp` GPUs, and its weights.

Norms, biases and convolutions are left out of the weights. They are about a thousandth of them.
"""

from dataclasses import dataclass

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


def projection(module: str, depth: int, width: int, most_shards: int | None = None) -> Weight:
    """A matrix of `depth` by `width`, of which each GPU holds a part of the width."""
    return Weight(module, depth * width, most_shards, width=width)


def mlp_weights(module: str, hidden: int, width: int, matrices: int = 3) -> list[Weight]:
    """An MLP's projections: down, up and, in most models, a gate."""
    return [projection(f"{module}.{name}", hidden, width) for name in ("down_proj", "up_proj", "gate_proj")[:matrices]]


@dataclass(frozen=True, kw_only=True)
class GroupedAttention:
    """A key and a value for each KV head. The heads are dealt out to the GPUs, at least one each."""

    heads: int
    kv_heads: int
    head_dim: int
    gated: bool = False  # The query projection also makes a gate for the output.

    def token_values(self, tp: int) -> int:
        return 2 * max(self.kv_heads // tp, 1) * self.head_dim

    def splits(self, tp: int) -> bool:
        return self.heads % tp == 0 and max(self.kv_heads, tp) % min(self.kv_heads, tp) == 0

    def weights(self, hidden: int) -> list[Weight]:
        return [
            projection("self_attn.q_proj", hidden, (1 + self.gated) * self.heads * self.head_dim),
            projection("self_attn.k_proj", hidden, self.kv_heads * self.head_dim, self.kv_heads),
            projection("self_attn.v_proj", hidden, self.kv_heads * self.head_dim, self.kv_heads),
            projection("self_attn.o_proj", hidden, self.heads * self.head_dim),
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

    def token_values(self, tp: int) -> int:
        return self.kv_rank + self.rope_dim

    def splits(self, tp: int) -> bool:
        return self.heads % tp == 0

    def weights(self, hidden: int) -> list[Weight]:
        queries = "self_attn.q_b_proj" if self.q_rank else "self_attn.q_proj"
        return [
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

    def slot_bytes(self, tp: int, state_bytes: int) -> int:
        channels = self.heads // tp * self.head_dim
        conv_channels = channels + 2 * max(self.groups // tp, 1) * self.state_size
        return channels * self.state_size * state_bytes + conv_channels * (self.conv_kernel - 1) * CONV_BYTES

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


def expert_weights(module: str, hidden: int, each: int, count: int, per_token: int) -> list[Weight]:
    """The router, and `count` experts of `each` parameters."""
    return [
        Weight(f"{module}.gate", hidden * count, 1, quantized=False),
        Weight(f"{module}.experts.0.down_proj", each * count, used=min(per_token / count, 1)),
    ]
