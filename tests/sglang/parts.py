"""SGLang's own objects, at a small size: stock, or after the plugin has taken them over."""

from functools import cache
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

from fusedpool.bench.operations.stock import make_allocator
from fusedpool.sglang.allocators import watches_of
from fusedpool.sglang.features import Uncovered, reclaim
from fusedpool.sglang.features.fused_step.decode import Decoder
from fusedpool.sglang.features.pools.takeover import Takeover
from fusedpool.sglang.startup import hooks
from fusedpool.sglang.startup.catalog import ALL_TRAITS, FEATURES
from fusedpool.sglang.startup.selection import feature_class
from tests.rig.costs import Counts, OperatorCounter, watch_pools
from tests.sglang.objects import NO_BEAMS, add_states, make_cache, make_decode_batch, make_request


@cache
def install_every_hook():
    """A target is hooked only once in a process, so it gets the hooks of every set-up that has no event loop."""
    features = [
        feature_class(name)(configurator(), ALL_TRAITS - {"pipeline"}) for name in FEATURES if name != "disaggregation"
    ]
    assert hooks.install(hooks.common_hooks(ALL_TRAITS), *(feature.hooks() for feature in features)) == []


def objection(check, *args):
    """The reason for which `check(*args)` turns a feature off, or None."""
    try:
        check(*args)
    except Uncovered as uncovered:
        return str(uncovered)
    return None


def configurator(**model):
    """For a dense model."""
    config = SimpleNamespace(is_encoder_decoder=False, hf_config=SimpleNamespace(architectures=["Tiny"]))
    defaults = {"is_draft_worker": False, "is_hybrid_swa": False, "mambaish_config": None, "device": "cpu"}
    return SimpleNamespace(model_config=config, **defaults | model)


class Parts:
    def __init__(
        self,
        page_size,
        full_pages,
        window_pages=None,
        *,
        ours=True,
        states=0,
        rows=8,
        width=64,
        tracking=None,
        need_sort=False,
        **options,
    ):
        window_tokens = (window_pages or 0) * page_size
        allocator = make_allocator(page_size, full_pages * page_size, window_tokens, "cpu", need_sort=need_sort)
        self.windowed, self.page_size, self.allocator = bool(window_pages), page_size, allocator
        self.sides = [allocator.full_attn_allocator, allocator.swa_attn_allocator] if window_pages else [allocator]
        for side in self.sides:
            side.use_triton_kernels = side.supports_fused_decode_write = False
        self.requests = ReqToTokenPool(rows, width, "cpu", enable_memory_saver=False)
        if states:
            allocator.state = add_states(self.requests, states, **(tracking or {}))
        self.table = self.requests.req_to_token
        if ours:
            Takeover(allocator, self.requests, **options).commit()

    def with_cache(self, window=None, **options):
        self.cache = make_cache(self.allocator, self.requests, window, **options)
        return self

    def start_decoder(self, kind=Decoder):
        """As the scheduler's event loop does. A decoder reads SGLang's settings once."""
        if watches_of(self.allocator):
            self.allocator.fusedpool_decoder = kind(self.cache, NO_BEAMS)
            reclaim.start(self.as_scheduler())

    def as_scheduler(self):
        return SimpleNamespace(token_to_kv_pool_allocator=self.allocator, tree_cache=self.cache)

    def available(self):
        return [side.available_size() for side in self.sides]

    def grow(self, spans, verb="alloc_extend", **options):
        """Grow each (row, old, new) as the scheduler does. False if that was refused."""
        rows, old, new = (torch.tensor(column) for column in zip(*spans, strict=True))
        count, last = int((new - old).sum()), torch.where(old > 0, self.table[rows, old - 1].long(), -1)
        if self.page_size == 1:
            slots = self.allocator.alloc(count)
        elif verb == "alloc_decode":
            slots = self.allocator.alloc_decode(new, new, last)
        else:
            slots = getattr(self.allocator, verb)(old, old, new, new, last, count, **options)
        if slots is not None:
            for (row, start, end), part in zip(spans, slots.split((new - old).tolist()), strict=True):
                self.table[row, start:end] = part
        return slots is not None

    def run(self, lengths):
        """A decode batch of new requests with these lengths."""
        rows = self.requests.alloc_rows(len(lengths))
        assert self.grow([(row, 0, length) for row, length in zip(rows, lengths, strict=True)])
        self.start_decoder()
        return make_decode_batch(self.cache, list(map(make_request, rows, lengths)), torch.device("cpu"))

    def cost(self, call):
        """The launches and syncs of `call` and of whatever it leaves queued."""
        watches, counts = watches_of(self.allocator), Counts()
        with (
            watch_pools(counts, [watch.pool for watch in watches]),
            OperatorCounter(counts, [self.requests.req_generation]),
        ):
            call()
            for watch in watches:
                watch.pool.apply_staged()
        return counts

    def audit(self):
        """The host's counts are the device's, and nothing has faulted."""
        counted = self.available()
        for watch in watches_of(self.allocator):
            watch.pool.apply_staged()
            watch.pool.audit()
            assert not watch.alarms.take()
        assert counted == [len(side.get_all_free_pages()) * self.page_size for side in self.sides]


def sizes(full_tokens, window_tokens=None):
    return SimpleNamespace(
        max_total_num_tokens=full_tokens, full_max_total_num_tokens=full_tokens, swa_max_total_num_tokens=window_tokens
    )
