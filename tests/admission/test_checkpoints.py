"""Which checkpoints are worth a slot. A block is 64 tokens, and a key is a conversation's name and a block's number."""

import pytest

from fusedpool.admission.checkpoints import CheckpointPolicy
from fusedpool.admission.returns import Returns

BATCH, LIFE = 100, 250


def keys(name, num_tokens, shared_tokens=0):
    return [("shared" if block < shared_tokens // 64 else name, block) for block in range(num_tokens // 64)]


class Server:
    def __init__(self):
        self.evicted, self.step = set(), 0
        self.policy = CheckpointPolicy(64, 240, lambda handle: handle not in self.evicted)

    def arrive(self, name, num_tokens, shared_tokens=0):
        return self.policy.note_arrival(keys(name, num_tokens, shared_tokens), self.step)

    def serve(self, name, num_tokens, cached=False):
        prompt = self.arrive(name, num_tokens)
        self.policy.note_start(prompt, 0, self.step - LIFE)
        self.policy.note_finish(prompt, prompt.keys[-1], num_tokens, name if cached else None, self.step)

    def learn(self, think_steps):
        """Requests that keep no checkpoint. Each comes back after so many steps, or never."""
        for name in range(600):
            self.serve(name, 1024)
            self.step += 4
            if think_steps is not None and (earlier := name - think_steps // 4) >= 0:
                self.arrive(earlier, 2048)
        return self

    def reprice(self, waiting=(), num_waiting=0):
        running = [self.arrive("running", 0) for _ in range(BATCH)]
        for prompt in running:
            prompt.started = self.step
        return self.policy.reprice(self.step, running, waiting, max(num_waiting, len(waiting)))

    def keeps(self, num_tokens, **queue):
        self.reprice(**queue)
        return self.policy.keeps(self.arrive("new", 0), num_tokens)


def test_a_cold_server_keeps_checkpoints():
    assert Server().keeps(128)


def test_checkpoints_that_nobody_comes_back_for_are_given_up():
    assert not Server().learn(None).keeps(8192)


def test_hits_are_learnt_from_requests_that_kept_nothing_and_pay_from_where_they_save_more_than_the_slot():
    server = Server().learn(0)  # A slot for 250 steps in a batch of 100 is 2.5 passes, or 625 tokens.
    assert server.keeps(704) and not server.keeps(576)


def test_the_longer_a_state_waits_for_its_hit_the_more_it_must_save():
    assert Server().learn(0).keeps(1024) and not Server().learn(400).keeps(1024) and Server().learn(400).keeps(2560)
    assert not Server().learn(0).keeps(1024, num_waiting=200)


def test_a_shift_to_conversations_is_followed():
    server = Server().learn(None)
    for name in range(1000, 1300):
        server.serve(name, 1024)
        server.arrive(name, 2048)
        server.step += 4
    assert server.keeps(1024)


def test_a_state_that_a_waiting_request_wants_is_kept_if_its_turn_comes_soon_enough():
    server = Server().learn(None)
    for name in "near", "far", "unwanted", "evicted":
        server.serve(name, 512, cached=True)
    server.evicted.add("evicted")
    others = [server.arrive(("other", place), 64) for place in range(150)]
    queue = [server.arrive("evicted", 640), server.arrive("near", 640), *others, server.arrive("far", 640)]
    assert server.reprice(queue) == ["near"]


def test_a_state_that_has_had_its_next_turn_is_not_kept():
    server = Server().learn(0)
    server.serve("talk", 4096, cached=True)
    assert server.reprice() == ["talk"]
    server.arrive("talk", 5000)
    assert server.reprice() == []


def test_a_shared_state_is_kept_until_it_has_been_idle_for_longer_than_its_hits_are_worth():
    server = Server().learn(None)
    prompt = server.arrive("a", 2048, shared_tokens=1024)
    server.policy.note_shared(prompt, prompt.keys[15], 1024, "system", server.step)
    server.step += 400
    assert server.reprice() == ["system"]
    server.step += 100
    assert server.reprice() == []


@pytest.mark.parametrize("handle", [None, "system"])
def test_a_request_that_ends_at_a_shared_state_leaves_it_shared(handle):
    server = Server().learn(None)
    first, second = (server.arrive(name, 1030, shared_tokens=1024) for name in "ab")
    server.policy.note_shared(first, first.keys[15], 1024, "system", server.step)
    server.policy.note_finish(second, second.keys[15], 1024, handle, server.step)
    assert server.reprice() == ["system"]


@pytest.mark.parametrize("note", [CheckpointPolicy.note_finish, CheckpointPolicy.note_shared])
def test_a_shared_state_that_is_cached_again_keeps_its_hits(note):
    server = Server().learn(None)
    first, second = (server.arrive(name, 1030, shared_tokens=1024) for name in "ab")
    server.policy.note_shared(first, first.keys[15], 1024, "system", server.step)
    server.arrive("c", 1030, shared_tokens=1024)
    server.evicted.add("system")
    assert server.reprice() == []
    note(server.policy, second, second.keys[15], 1024, "system again", server.step)
    server.step += 600  # One hit pays for 409 steps.
    assert server.reprice() == ["system again"]


def test_tokens_that_a_shared_state_saves_anyway_do_not_count_for_a_requests_own():
    server = Server().learn(0)
    first = server.arrive("a", 4096, shared_tokens=4096)
    server.policy.note_shared(first, first.keys[-1], 4096, "system", server.step)
    server.reprice()
    prompt = server.arrive("b", 4200, shared_tokens=4096)
    assert not server.policy.keeps(prompt, 4200) and server.policy.keeps(prompt, 5000)


@pytest.mark.parametrize(
    ("num_prompts", "cached", "branch"), [(2, 0, None), (3, 0, 704), (3, 640, None), (12, 640, 704)]
)
def test_a_prefill_stops_at_a_common_prefix_only_if_enough_others_will_hit_it(num_prompts, cached, branch):
    server = Server()
    prompts = [server.arrive(name, 1500, shared_tokens=704) for name in range(num_prompts)]
    assert server.policy.branch_point(prompts[0], cached) is None
    assert server.policy.branch_point(prompts[1], cached) == branch


def test_a_conversations_own_history_is_no_common_prefix():
    server = Server()
    for turn in range(1, 6):
        server.serve("talk", 1024 + 64 * turn)
    assert server.policy.branch_point(server.arrive("talk", 1500), 0) is None


def test_a_return_to_a_state_that_is_forgotten_does_not_count_for_the_one_in_its_place():
    returns = Returns(hopeful=True)
    numbers = [returns.note_left(step) for step in range(5000)]
    before = returns.estimate(6000).from_before(100)
    for number in numbers[:900]:
        returns.note_return(number, 5000)
    assert returns.estimate(6000).from_before(100) == before
