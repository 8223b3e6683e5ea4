"""Speculative decoding: what drafts the tokens, and the memory that it takes of each GPU."""

import shlex
from dataclasses import dataclass, replace

from fusedpool.replay.models.checkpoint import find_checkpoint
from fusedpool.replay.models.fields import Fields, read_fields
from fusedpool.replay.models.model import Model
from fusedpool.replay.models.parts import Storage, Weight
from fusedpool.replay.models.weights import Weights

# The architectures whose own draft layer SGLang can run.
_WITH_DRAFT_LAYER = ("DeepseekV3", "DeepseekV4", "Glm4Moe", "GlmMoeDsa", "MiMoV2", "NemotronH", "Qwen3Next", "Qwen3_5")


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """A chain of `num_tokens` guesses for each request, which one decode step checks."""

    num_tokens: int
    algorithm: str  # as --speculative-algorithm names it
    source: str  # for the user
    weights: Weights
    num_layers: int = 0  # of attention, each with a KV cache
    path: str | None = None  # of a separate draft model
    config: Fields | None = None  # and its config

    def flags(self) -> list[str]:
        flags = [f"--speculative-algorithm {self.algorithm}"]
        if self.path:
            flags.append(f"--speculative-draft-model-path {shlex.quote(self.path)}")
        if self.algorithm == "NGRAM":  # It takes this in place of --speculative-eagle-topk.
            flags.append("--speculative-ngram-max-bfs-breadth 1")
        return flags

    def token_bytes(self, model: Model, tp: int, storage: Storage) -> dict[str, int]:
        """By pool: what the draft's layers add to a token. SGLang budgets for layers like the model's own."""
        sizes = model.cache_bytes(tp, storage)
        per_layer = {"full": sizes["full"] // model.num_layers["full"]}
        if self.config is None and model.window:  # The model's own draft layer may be of either kind.
            per_layer["window"] = sizes["window"] // model.num_layers["window"]
        if self.config is not None and "kv_lora_rank" not in self.config:
            heads = self.config.count("num_attention_heads")
            head_dim = self.config.count("head_dim", default=self.config.count("hidden_size") // heads)
            kv_heads = max(self.config.count("num_key_value_heads", default=heads) // tp, 1)
            per_layer["full"] = max(per_layer["full"], 2 * kv_heads * head_dim * storage.kv_bytes)
        return {pool: self.num_layers * size for pool, size in per_layer.items()}

    def scratch_bytes(self, model: Model, tp: int, storage: Storage, *, unified: bool) -> int:
        """For each running request: the state after each token of a step, so that any guess can be taken back."""
        state_bytes = model.cache_bytes(tp, storage).get("state", 0)
        on_flashinfer = storage.platform in ("blackwell", "unknown") and storage.state_bytes == 2
        if state_bytes and model.family.layout == "gated-delta" and not unified and not on_flashinfer:
            # In place of each head's matrix, SGLang keeps the two vectors and the gate that change it, in float32.
            conv_bytes = model.cache_bytes(tp, replace(storage, state_bytes=0))["state"]
            values = model.config.count("linear_value_head_dim") + model.config.count("linear_key_head_dim") + 1
            heads = model.num_layers["state"] * (model.config.count("linear_num_value_heads") // tp)
            state_bytes = conv_bytes + heads * values * 4
        return (self.num_tokens + 1) * state_bytes


def own_drafts(model: Model, weights: Weights, num_tokens: int) -> Drafts:
    """From the model's own draft layer, or else from n-grams of the request's text."""
    stated = model.config.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0, least=0)
    has_layer = stated > 0 or model.architecture == "Qwen3NextForCausalLM"
    if not has_layer or not weights.draft_layer or not model.architecture.startswith(_WITH_DRAFT_LAYER):
        source = "n-grams, since the model has no draft layer"
        return Drafts(num_tokens=num_tokens, algorithm="NGRAM", source=source, weights=Weights("", []))
    own = Weights("", weights.draft_layer + _tables(model))
    return Drafts(num_tokens=num_tokens, algorithm="EAGLE", source="the model's own layer", weights=own, num_layers=1)


def separate_drafts(model: Model, name: str, total_bytes: float | None, num_tokens: int) -> Drafts:
    """From the draft model that `name` is the config, the folder or the Hugging Face id of."""
    checkpoint = find_checkpoint(name)
    config = read_fields(checkpoint.config_file)
    config = config.section("text_config").over(config.values)
    architecture = " ".join(config.names("architectures")).lower()
    if any(kind in architecture for kind in ("dflash", "dspark", "dfly")):
        raise config.error("the memory of drafts that come in blocks is not known; plan from --server-info")
    if total_bytes is None:
        total_bytes = sum((checkpoint.tensor_bytes() or {}).values())
    if not total_bytes:
        raise config.error("there are no safetensors files to size the draft model by; give --draft-weights-gb")
    num_layers = config.count("num_hidden_layers", most=1024)
    if "eagle3" in architecture or "draft_vocab_size" in config:
        algorithm = "EAGLE3"
    else:
        algorithm = "EAGLE" if "eagle" in architecture or num_layers == 1 else "STANDALONE"
    sized = [(Weight("self_attn", 0), total_bytes)]  # With DP attention, each group of GPUs has a copy.
    path = checkpoint.hub_id or str(checkpoint.config_file.parent)
    return Drafts(
        num_tokens=num_tokens,
        algorithm=algorithm,
        source=path,
        weights=Weights("", sized if algorithm == "STANDALONE" else sized + _tables(model)),
        num_layers=num_layers,
        path=path,
        config=config,
    )


def _tables(model: Model) -> list[tuple[Weight, float]]:
    """An EAGLE draft shares the model's embeddings and output head, but has its own until the pools are sized."""
    table_bytes = 2.0 * model.config.count("vocab_size") * model.config.count("hidden_size")
    return [(Weight("embed_tokens", 0), table_bytes), (Weight("lm_head", 0), table_bytes)]
