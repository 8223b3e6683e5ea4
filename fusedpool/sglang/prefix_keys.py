"""Names the prefixes of a request. A prefix's key is the CRC of its tokens."""

from array import array
from collections.abc import Sequence
from zlib import crc32

from sglang.srt.runtime_context import process_model_config

from fusedpool.sglang.protocols import Req

BLOCK_TOKENS = 64  # between two keys, unless a page or a Mamba model's checkpoints need more
_TOKEN_BYTES = 8


def prompt_keys(req: Req, block_tokens: int) -> Sequence[int]:
    """A key for each whole block that the prefix cache could give a prompt. They are computed once."""
    known: dict[int, Sequence[int]] = vars(req).setdefault("fusedpool_keys", {})
    if (keys := known.get(block_tokens)) is None:
        keys = known[block_tokens] = _block_keys(req, block_tokens)
    return keys


def _block_keys(req: Req, block_tokens: int) -> Sequence[int]:
    # A streaming session resumes from its own slots. SGLang prefills the last token, and any whose logprobs are wanted.
    length = (
        0 if is_streaming(req) or _reads_its_prompt(req) else req._compute_max_prefix_len(len(req.origin_input_ids))
    )
    data = array("q", req.origin_input_ids[:length]).tobytes()
    size, key = block_tokens * _TOKEN_BYTES, _namespace(req)
    return array("I", [key := crc32(data[end - size : end], key) for end in range(size, len(data) + 1, size)])


def is_changed_by_a_hit(req: Req) -> bool:
    """Whether SGLang can answer it wrongly from a cached prefix."""
    media = req.multimodal_inputs
    # A prefill that resumes within an image attends causally there. Models with M-RoPE do that in any case.
    has_two_way_media = media is not None and not media.causal_media_prefix and media.mrope_positions is None
    return has_two_way_media or _reads_its_prompt(req)


def _reads_its_prompt(req: Req) -> bool:
    """Whether its answer is read from within its prompt. A hit or a cut would take those tokens away."""
    # An embedding model may attend both ways or pool every token, and SGLang leaves the prefix cache on for BERT.
    if req.sampling_params.max_new_tokens == 0 and not process_model_config().is_generation:
        return True
    return bool(req.token_indices_to_pool or req.multi_item_delimiter_indices or req.return_hidden_states is True)


def key_at(req: Req, length: int) -> int:
    """Of the first `length` tokens of its prompt and output."""
    tokens = array("q", req.origin_input_ids)
    tokens.extend(req.output_ids)
    return crc32(tokens[:length], _namespace(req))


def is_streaming(req: Req) -> bool:
    return req.session is not None and bool(req.session.streaming)


def _namespace(req: Req) -> int:
    return crc32(ascii((req.extra_key, req.cache_salt)).encode())
