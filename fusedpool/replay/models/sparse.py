"""The parts of attention that reads only some of a request's tokens, or summaries of them.

An indexer chooses what to read. It scores a small key of its own, of which every GPU keeps a copy.
"""

from fusedpool.kernels.layout import cdiv
from fusedpool.replay.models.families import BY_HAND, Family
from fusedpool.replay.models.fields import Fields
from fusedpool.replay.models.parts import Cache, Heads, Parts, Weight, projection

_V4_PAGE_TOKENS = 256
_V4_HEAD_DIM, _V4_ROPE_DIM, _INDEX_HEAD_DIM = 512, 64, 128  # SGLang's kernels take no others.
_V4_ROW_BYTES = 584  # 448 values in FP8, 8 bytes for their scales, and 64 RoPE values in bfloat16
_V4_PAGE_ALIGNMENT = 576  # bytes
_INDEX_KEY_BYTES = _INDEX_HEAD_DIM + 4  # always in FP8, with a float32 scale


def sparse_parts(config: Fields, family: Family, num_layers: int) -> list[Parts]:
    """Each layer's indexer and compressors."""
    match family.layout:
        case "minimax-m3":
            return _block_indexers(config, num_layers)
        case "dsa":
            keys = Weight("self_attn.indexer.wk", config.count("hidden_size") * _INDEX_HEAD_DIM, 1)
            return [
                [] if shares else [*_token_indexer(config, 1), keys] for shares in _shares_index(config, num_layers)
            ]
        case "deepseek-v4":
            return [_summaries(config, ratio) for ratio in config.numbers("compress_ratios", num_layers)]
    return [[] for _ in range(num_layers)]


def shared_window_attention(config: Fields) -> Parts:
    """DeepSeek-V4's attention: one row for all heads and each token of the window, copied to every GPU."""
    if (config.count("head_dim"), config.count("qk_rope_head_dim")) != (_V4_HEAD_DIM, _V4_ROPE_DIM):
        raise config.error(f"head_dim must be {_V4_HEAD_DIM} and qk_rope_head_dim {_V4_ROPE_DIM}, as SGLang needs")
    hidden, heads, q_rank = map(config.count, ("hidden_size", "num_attention_heads", "q_lora_rank"))
    groups, output_rank = config.count("o_groups"), config.count("o_lora_rank")
    streams = config.count("hc_mult", default=4)  # of the residual, mixed before the attention and before the experts
    return [
        Heads(heads, "attention heads"),
        Heads(groups, "output groups"),
        _v4_rows("window", 1),
        Weight("self_attn.wq_a", hidden * q_rank, 1),
        Weight("self_attn.wkv", hidden * _V4_HEAD_DIM, 1),
        projection("self_attn.wq_b", q_rank, heads * _V4_HEAD_DIM),
        Weight("self_attn.wo_a", heads * _V4_HEAD_DIM * output_rank, quantized=False),  # in 16 bits on most GPUs
        projection("self_attn.wo_b", hidden, groups * output_rank),
        Weight("hc_fn", 2 * (2 + streams) * streams**2 * hidden, 1, quantized=False),
    ]


def _v4_rows(pool: str, ratio: int) -> Cache:
    """A row for each `ratio` tokens, in aligned pages."""
    page_bytes = cdiv(_V4_PAGE_TOKENS // ratio * _V4_ROW_BYTES, _V4_PAGE_ALIGNMENT) * _V4_PAGE_ALIGNMENT
    return Cache(pool, page_bytes / _V4_PAGE_TOKENS, "byte")


def _summaries(config: Fields, ratio: int) -> Parts:
    """DeepSeek-V4 sums up each `ratio` tokens in one row of the full pool, and at a ratio of 4 in an indexer's key too.

    Tokens that are not yet summed up lie in a buffer, as values and scores. At a ratio of 4, two summaries overlap,
    and there is a buffer of 8 tokens for each page of the window pool. At 128 there is one for each running request.
    """

    def compressor(owner: str, head_dim: int) -> Parts:
        width = (4 if ratio == 4 else 2) * head_dim
        pool, num_tokens = ("window", 8 / _V4_PAGE_TOKENS) if ratio == 4 else ("request", 128)
        weight = Weight(f"{owner}.compressor.wkv_gate", config.count("hidden_size") * width, 1, quantized=False)
        return [Cache(pool, num_tokens * width, "unsummed"), weight]

    if ratio not in (0, 4, 128):
        raise config.error(f"the memory layout of layers with compress_ratios of {ratio} is not known; {BY_HAND}")
    parts: Parts = [_v4_rows("full", ratio), *compressor("self_attn", _V4_HEAD_DIM)] if ratio else []
    if ratio == 4:
        parts += _token_indexer(config, ratio) + compressor("self_attn.indexer", _INDEX_HEAD_DIM)
    return parts


def _token_indexer(config: Fields, ratio: int) -> Parts:
    """DeepSeek's indexer, with a key for each `ratio` tokens, but without what makes the keys."""
    if config.count("index_head_dim") != _INDEX_HEAD_DIM:
        raise config.error(f"index_head_dim must be {_INDEX_HEAD_DIM}, as SGLang needs")
    heads = config.count("index_n_heads")
    return [
        Cache("full", _INDEX_KEY_BYTES / ratio, "byte"),
        Weight("self_attn.indexer.wq_b", config.count("q_lora_rank") * heads * _INDEX_HEAD_DIM, 1),
        Weight("self_attn.indexer.weights_proj", config.count("hidden_size") * heads, 1, quantized=False),
    ]


def _shares_index(config: Fields, num_layers: int) -> list[bool]:
    """For each layer, whether it reads the tokens that an earlier layer's indexer chose, and has no indexer."""
    for name, shared in ("indexer_types", "shared"), ("index_topk_pattern", "S"):
        if name in config:
            kinds = list(config.get(name, "")) if name == "index_topk_pattern" else config.names(name)
            return [kinds[index : index + 1] == [shared] for index in range(num_layers)]
    period, offset = config.count("index_topk_freq", default=1), config.count("index_skip_topk_offset", default=2)
    return [max(index - offset + 1, 0) % period != 0 for index in range(num_layers)]


def _block_indexers(config: Fields, num_layers: int) -> list[Parts]:
    """MiniMax-M3's indexers keep one key for each token and, in some layers, one value."""
    hidden = config.count("hidden_size")
    sparse = config.section("sparse_attention_config").over({"sparse_disable_index_value": [0] * num_layers})
    heads, head_dim = sparse.count("sparse_num_index_heads"), sparse.count("sparse_index_dim")

    def half(cached: str, other: str) -> Parts:
        return [
            Cache("full", head_dim, "block index"),
            Weight(f"self_attn.index_{cached}_proj", hidden * head_dim, 1),
            projection(f"self_attn.index_{other}_proj", hidden, heads * head_dim, heads),
        ]

    keys, values = half("k", "q"), half("v", "o")
    indexed = sparse.numbers("sparse_attention_freq", num_layers)
    keys_only = sparse.numbers("sparse_disable_index_value", num_layers)
    return [(keys if keys_only[index] else keys + values) if indexed[index] else [] for index in range(num_layers)]
