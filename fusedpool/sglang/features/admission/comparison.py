"""Runs SGLang's adder and ours on one scratch server. Where the forecast plays no part, they must agree."""

from types import SimpleNamespace
from typing import Any

from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.twins import Twins
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features.admission.adder import BudgetAdder
from fusedpool.sglang.features.scratch import NUM_TOKENS, Scratch, require_same

# Each pass is the prompts that wait, and the chunk size: some that fit, a hit, one too long, and one that is cut.
_PASSES = [([(3, 20), (1, 40), (4, 30)], None), ([(3, 100), (4, 150)], None), ([(3, 20), (4, 100)], 64)]


def compare_adders() -> None:
    for prompts, chunk_tokens in _PASSES:
        stock, ours = (_admit(prompts, chunk_tokens, ours=side) for side in (False, True))
        require_same("an admission pass", stock, ours)


def _admit(prompts: list[tuple[int, int]], chunk_tokens: int | None, *, ours: bool) -> list[Any]:
    """The tokens that are to be had, and the span that each admitted request would prefill."""
    server = Scratch()
    server.open_cache()
    cached, running = server.request(1, 32), server.request(2, 48)
    server.prefill(cached)
    server.prefill(running)
    server.release(cached, cached=True)

    counts = counts_of(server.allocator, server.cache)
    scheduler_side = SimpleNamespace(
        counts=counts,
        line=SimpleNamespace(refuse_quote=lambda *_: None),
        twins=Twins(lambda req: (), 1, needs_branch=False),
        scheduler=SimpleNamespace(waiting_queue=[]),
        decode_tokens=1,
        open_budget=lambda *_: AdmissionBudget(counts),
        takes=lambda req: True,
        is_idle=lambda: False,
        note_start=lambda *_, **__: None,
    )
    kind = type("Adder", (BudgetAdder,), {"admission": scheduler_side}) if ours else PrefillAdder
    adder = kind(1, server.cache, server.allocator, SimpleNamespace(reqs=[]), 1.0, NUM_TOKENS, chunk_tokens)
    unused = counts.unused("full") if ours else adder.rem_total_tokens
    for token, length in prompts:
        adder.add_one_req(server.request(token, length), has_chunked_req=False, truncation_align_size=None)
    return [unused, *((req.prefix_len, req.extend_end) for req in adder.can_run_list)]
