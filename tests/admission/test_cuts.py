from itertools import count

from fusedpool.admission.cuts import Cuts

BLOCK = 64


def keys_of(document):
    return [(document, block) for block in range(16)]


def spend(cuts):
    """Cuts prompts that nobody resumes from, for as long as it may. Returns how many."""
    for made in count():
        if not cuts.can_pay():
            return made
        cuts.note_start(keys_of(object()), 0, 0, 4 * BLOCK)


def after_a_cut(tokens):
    cuts = Cuts(BLOCK)
    cuts.note_start(keys_of("a"), 0, 0, tokens)
    assert spend(cuts) == 3
    return cuts


def test_a_hit_pays_for_as_many_cuts_as_it_saves():
    cuts = after_a_cut(16 * BLOCK)
    cuts.note_start(keys_of("a"), 16 * BLOCK, 0, None)
    assert spend(cuts) == 2


def test_a_hit_on_any_other_state_pays_for_none():
    cuts = after_a_cut(15 * BLOCK)
    for document, cached in [("b", 15 * BLOCK), ("a", 14 * BLOCK), ("a", 15 * BLOCK + 1), ("a", 17 * BLOCK), ("a", 0)]:
        cuts.note_start(keys_of(document), cached, 0, None)
    assert spend(cuts) == 0


def test_a_system_prompt_pays_for_only_a_few_cuts_however_often_it_is_hit():
    cuts = after_a_cut(16 * BLOCK)
    for _ in range(100):
        cuts.note_start(keys_of("a"), 16 * BLOCK, 0, None)
    assert spend(cuts) == 4


def test_a_hundredth_of_the_prefilled_tokens_goes_to_trying_again_and_little_is_saved_up():
    cuts = after_a_cut(BLOCK)
    cuts.note_start(keys_of("b"), 0, 100_000, None)
    assert spend(cuts) == 2
    cuts.note_start(keys_of("b"), 0, 10**9, None)
    assert spend(cuts) == 32
