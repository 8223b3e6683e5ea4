"""Tells a `CheckpointPolicy` which prefixes requests bring and leave."""

from fusedpool.admission.checkpoints import CheckpointPolicy
from fusedpool.sglang.prefix_keys import is_streaming, key_at, prompt_keys
from fusedpool.sglang.protocols import Req, Scheduler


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
        if not hasattr(req, "fusedpool_prompt"):  # Otherwise it has been retracted.
            req.fusedpool_prompt = self.policy.note_arrival(prompt_keys(req, self.block_tokens), self.step)

    def note_start(self, req: Req) -> None:
        self.policy.note_start(req.fusedpool_prompt, req.prefix_len, self.step)

    def note_cached(self, req: Req) -> None:
        """The prefix cache has taken a running request's checkpoint."""
        if (length := req.kv.cache_protected_len) == req.mamba_branching_seqlen:
            self.policy.note_shared(req.fusedpool_prompt, key_at(req, length), length, req.last_node, self.step)

    def note_finish(self, req: Req, cached_tokens: int) -> None:
        """`cached_tokens` is the length at which `req` has left a checkpoint in the prefix cache, or 0."""
        if is_streaming(req) or not hasattr(req, "fusedpool_prompt"):
            return
        num_prompt = len(req.origin_input_ids)
        length = (num_prompt + len(req.output_ids) - 1) // self._decode_interval * self._decode_interval
        length = (cached_tokens or max(length, num_prompt)) // self.block_tokens * self.block_tokens
        node = req.last_node if cached_tokens else None
        self.policy.note_finish(req.fusedpool_prompt, key_at(req, length), length, node, self.step)
