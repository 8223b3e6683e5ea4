"""What a draft model asks of the allocator, for batches that a CPU engine would take minutes to verify."""

import pytest
import torch
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.runtime_context import get_context

from tests.sglang import stand_ins
from tests.sglang.parts import Parts

pytestmark = [pytest.mark.sglang, pytest.mark.usefixtures("server")]


def costs(page_size, count):
    """The launches and syncs as `count` requests take room for drafts, and as they end with that room unused."""
    parts = Parts(page_size, count * 24 // page_size, rows=count).with_cache(disable=True)
    batch, lengths = parts.run([6] * count), torch.full([count], 6)
    rows, ends = torch.tensor([req.kv.req_pool_idx for req in batch.reqs]), lengths + 12
    written = []

    def take():
        spans = {"cur_kv_lens": lengths, "cur_kv_lens_cpu": lengths, "nxt_kv_lens": ends, "nxt_kv_lens_cpu": ends}
        allocation.alloc_for_spec_decode(
            parts.cache,
            parts.requests,
            reqs=batch.reqs,
            req_pool_indices=rows,
            num_needed_tokens=12 * count,
            batch=batch,
            **spans,
        )

    def finish():
        parts.allocator.free_group_begin()
        for req in batch.reqs:
            release_kv_cache(req, parts.cache, checkpoint=False)
        parts.allocator.free_group_end()

    with pytest.MonkeyPatch.context() as patch, get_context().override_server_args(speculative_algorithm="EAGLE"):
        # SGLang writes the table itself, in one native kernel. Its stand-in would be counted request by request.
        patch.setattr(allocation, "assign_req_to_token_pool_func", lambda *args: written.extend(args))
        patch.setattr(allocation, "get_last_loc", allocation.get_last_loc_torch)
        taking = parts.cost(take)
        stand_ins.assign_req_to_token_pool_cpu(*written)
        finishing = parts.cost(finish)
    assert parts.available() == [count * 24]
    parts.audit()
    return [(cost.launches, cost.host_syncs) for cost in (taking, finishing)]


@pytest.mark.parametrize("page_size", [1, 4])
def test_room_for_drafts_costs_the_same_for_256_requests_as_for_8(page_size):
    (_, syncs), finishing = few = costs(page_size, 8)
    assert few == costs(page_size, 256) and (syncs, finishing) == (0, (1, 0))
