"""Tells a `CheckpointPolicy` which prefixes requests bring and leave. A prefix's key is the CRC of its tokens."""

from array import array
from zlib import crc32

from fusedpool.admission.checkpoints import CheckpointPolicy
from fusedpool.sglang.protocols import Req, Scheduler

_TOKEN_BYTES = 8


class Prefixes:
    def __init__(self, scheduler: Scheduler, policy: CheckpointPolicy, decode_interval: int) -> None:
        self._scheduler, self.policy, self._decode_interval = scheduler, policy, decode_interval
        self.block_tokens = policy.block_tokens
        self.num_prefills = 0

    @property
    def step(self) -> int:
        """Decode passes so far."""
        return int(self._scheduler.forward_ct - self.num_prefills)

    def note_arrival(self, req: Req) -> None:
        if hasattr(req, "fusedpool_prompt"):  # It has been retracted.
            return
        # A streaming session resumes from its own slots. A prompt's last token is always prefilled.
        data = b"" if _is_streaming(req) else array("q", req.origin_input_ids[:-1]).tobytes()
        size, key = self.block_tokens * _TOKEN_BYTES, _namespace(req)
        keys = [key := crc32(data[end - size : end], key) for end in range(size, len(data) + 1, size)]
        req.fusedpool_prompt = self.policy.note_arrival(array("I", keys), self.step)

    def mark_branch(self, req: Req) -> None:
        """Call once its prefix is matched. SGLang cuts its prefill at the branch, and caches the state there."""
        if req.mamba_branching_seqlen is None and req.bidir_prefix_len < 0 and not req.skip_radix_cache_insert:
            cached = req.prefix_len + req.host_hit_length
            req.mamba_branching_seqlen = self.policy.branch_point(req.fusedpool_prompt, cached)

    def note_start(self, req: Req) -> None:
        self.policy.note_start(req.fusedpool_prompt, req.prefix_len, self.step)

    def note_cached(self, req: Req) -> None:
        """The prefix cache has taken a running request's checkpoint."""
        if (length := req.kv.cache_protected_len) == req.mamba_branching_seqlen:
            self.policy.note_shared(req.fusedpool_prompt, _key(req, length), length, req.last_node, self.step)

    def note_finish(self, req: Req, cached_tokens: int) -> None:
        """`cached_tokens` is the length at which `req` has left a checkpoint in the prefix cache, or 0."""
        if _is_streaming(req) or not hasattr(req, "fusedpool_prompt"):
            return
        num_prompt = len(req.origin_input_ids)
        length = (num_prompt + len(req.output_ids) - 1) // self._decode_interval * self._decode_interval
        length = (cached_tokens or max(length, num_prompt)) // self.block_tokens * self.block_tokens
        node = req.last_node if cached_tokens else None
        self.policy.note_finish(req.fusedpool_prompt, _key(req, length), length, node, self.step)


def _is_streaming(req: Req) -> bool:
    return req.session is not None and bool(req.session.streaming)


def _namespace(req: Req) -> int:
    return crc32(ascii((req.extra_key, req.cache_salt)).encode())


def _key(req: Req, length: int) -> int:
    tokens = array("q", req.origin_input_ids)
    tokens.extend(req.output_ids)
    return crc32(tokens[:length], _namespace(req))
