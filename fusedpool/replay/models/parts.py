"""What a layer is made of, as far as memory goes: its weights, its caches, and the heads that GPUs share.

Norms, biases and convolutions are left out of the weights. They are about a thousandth of them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# The kinds of cached value. `Storage` gives the size of each.
ValueKind = Literal["kv", "state", "conv", "byte", "sparse latent", "sparse rope", "block index", "unsummed"]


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


class Cache(NamedTuple):
    """What a layer keeps for a token in the "full" or the "window" pool, in a "state" slot, or for a "request"."""

    pool: str
    values: float  # for each head
    kind: ValueKind
    heads: int = 1  # They are dealt out to the GPUs, and each GPU has at least one.


class Heads(NamedTuple):
    """Heads, or groups of them, that SGLang must be able to share evenly among the GPUs."""

    number: int
    name: str  # for the user
    copied: bool = False  # whether several GPUs can hold the same one

    def split(self, tp: int) -> bool:
        return self.number % tp == 0 or (self.copied and tp % self.number == 0)


Parts = list[Weight | Cache | Heads]


def projection(module: str, depth: int, width: int, most_shards: int | None = None) -> Weight:
    """A matrix of `depth` by `width`, of which each GPU holds a part of the width."""
    return Weight(module, depth * width, most_shards, width=width)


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

    def value_bytes(self) -> dict[ValueKind, float]:
        # Sparse MLA in FP8 has a float32 scale for each 128 values and RoPE in bfloat16, except on these GPUs.
        scaled = self.kv_bytes == 1 and self.platform not in ("blackwell", "amd")
        return {
            "kv": self.kv_bytes,
            "state": self.state_bytes,
            "conv": 2,  # A convolution's inputs are always in bfloat16.
            "byte": 1,
            "sparse latent": 1 + 4 / 128 if scaled else self.kv_bytes,
            "sparse rope": 2 if scaled else self.kv_bytes,
            "block index": 1 if self.kv_dtype == "fp8_e4m3" and self.platform in ("hopper", "blackwell") else 2,
            "unsummed": 8 if self.drafts else 4,  # float32, in a buffer that is twice as long with drafts
        }
