from collections import defaultdict

import pytest

from fusedpool import Forecaster
from fusedpool.admission.conversations import Conversations
from fusedpool.admission.line import Line, Waiter
from tests.admission.counts import Numbers, budget_for, running

BLOCK, HISTORY, OUTPUT = 100, 1000, 100
SIZE = HISTORY + OUTPUT


class Server:
    """A request is named (conversation, turn). The pool of 100,000 tokens makes a hit worth 200 steps of holding."""

    def __init__(self, *pools, system=0, window=0):
        self.counts, self.system = Numbers(dict.fromkeys(pools or ["full"], 100_000)), system
        self.turns, self.queue, self.step = {}, [], 0
        self.cached, self.looked_up = defaultdict(int), []
        self.conversations = Conversations(
            self.counts, self.turns.__getitem__, self._look_up, block_tokens=BLOCK, window=window
        )
        self.forecaster = Forecaster()
        self.line = Line(
            self.forecaster,
            self.counts,
            lambda request: Waiter(0, OUTPUT, True),
            gathered_tokens=0,
            conversations=self.conversations,
        )

    def _look_up(self, request):
        self.looked_up.append(request)
        return self.cached[request[0]]

    def arrive(self, name, turn=0, *, tokens=HISTORY, document=None):
        keys = [("system", block) for block in range(self.system // BLOCK)]
        keys += [(document, block) for block in range(10 if document else 0)]
        keys += [(name, block) for block in range((tokens + turn * 200) // BLOCK)]
        request, length = (name, turn), len(keys) * BLOCK + 1
        self.turns[request] = self.conversations.note_arrival(request, keys, length, self.queue, self.step)
        self.queue.append(request)
        self.line.note_queued(request)
        return request

    def serve(self, name, turn=0, **options):
        self.queue.remove(request := self.arrive(name, turn, **options))
        self.conversations.note_start(request, 0)
        self.conversations.note_finish(request, OUTPUT, self.step)
        self.cached[name] = self.system + HISTORY + turn * 200

    def learn(self, pause, *, one_in=1):
        """So many of 60 conversations come back after `pause` steps, for a turn that is still running."""
        for name in range(60):
            self.serve(name)
        self.step += pause
        for name in range(0, 60, one_in):
            self.queue.remove(request := self.arrive(name, 1))
            self.conversations.note_start(request, 0)
        self.step += 10_000
        return self

    def admitted(self, *, is_idle=False):
        """Those that a pass may take, in its order."""
        self.line.release()
        order = self.line.order(self.step, self.queue, is_idle=is_idle) or self.queue
        taken = order[: next((place for place, each in enumerate(order) if not self.line.takes(each)), len(order))]
        self.line.hold(self.step)
        return [name for name, _ in taken]

    def is_held(self):
        return self.line.is_held(self.step, 20, self.queue)


def crowded(server, *, ended=5, cold=4, spare=7 * SIZE + 50):
    """Some conversations have just ended a turn, and new ones wait."""
    for index in range(ended):
        server.serve(f"ended {index}")
    for index in range(cold):
        server.arrive(f"cold {index}")
    server.counts.free["full"] = spare
    return server


def test_new_requests_get_only_the_room_that_histories_leave_if_next_turns_come_soon():
    server = crowded(Server().learn(10))
    assert server.admitted() == ["cold 0", "cold 1"] and server.line.head_yields


@pytest.mark.parametrize("learnt", [None, {"pause": 1000}, {"pause": 2, "one_in": 10}], ids=["never", "late", "seldom"])
def test_nothing_is_held_where_next_turns_are_not_worth_it(learnt):
    server = crowded(Server().learn(**learnt) if learnt else Server())
    assert len(server.admitted()) == 4 and not server.line.head_yields


def test_short_conversations_do_not_make_long_single_turns_worth_holding():
    server = Server()
    for index in range(20):
        server.serve(f"single {index}", tokens=40_000)
    assert len(crowded(server.learn(10)).admitted()) == 4


@pytest.mark.parametrize(("ended", "num_passing"), [(5, 0), (0, 3)])
def test_no_short_answer_passes_a_refused_request_while_another_yields(ended, num_passing):
    server = crowded(Server().learn(10), ended=ended)
    server.counts.free["full"] = 6 * SIZE + 50
    line, budget = server.line, budget_for(server.forecaster, server.counts, [running(100, 900, certain=True)])
    quote = budget.quote(prompt_tokens=5000, max_new_tokens=20_000, ignore_eos=True)
    line.order(server.step, server.queue, is_idle=False)
    line.refuse_quote(server.queue[0], budget.refusal(quote), budget, quote)
    assert len(line.let_pass(server.step, server.queue)) == num_passing


def test_small_requests_do_not_shorten_the_patience_of_large_ones():
    def patience(num_small):
        server = crowded(Server().learn(10), cold=0)
        for index in range(num_small):
            server.queue.remove(server.arrive(f"small {index}", tokens=0))
        return server.turns[crowded(server, ended=0).queue[-1]].deadline - server.step

    assert patience(60) == pytest.approx(patience(0))


def test_a_history_is_given_up_once_its_next_turn_is_unlikely():
    server = Server().learn(10)
    for index in range(5):
        server.serve(f"ended {index}")
    server.step += 30
    assert len(crowded(server, ended=0).admitted()) == 4


def test_old_traffic_holds_nobody_back_after_an_idle_spell():
    server = Server().learn(10)
    server.conversations.note_idle()
    server.serve("lone")
    server.step += 5000
    server.serve("lone", 1)
    assert len(crowded(server).admitted()) == 4


def test_a_system_prompt_is_not_held_once_for_each_conversation():
    assert crowded(Server(system=20_000).learn(10), spare=7 * SIZE + 50).admitted() == ["cold 0", "cold 1"]


def test_the_window_pool_holds_a_window_for_each_history_and_room_for_a_prefill():
    server = crowded(Server("full", "window", window=100).learn(10), spare=100_000)
    server.counts.free["window"] = 850 + SIZE
    assert server.admitted() == ["cold 0", "cold 1", "cold 2"] and server.line.refusal.pool == "window"


def test_a_next_turn_passes_only_those_that_would_evict_a_history():
    server = crowded(Server().learn(10), spare=7 * SIZE + 500)
    server.arrive("ended 3", 1)
    assert server.admitted() == ["cold 0", "cold 1", "ended 3"]
    server.counts.free["full"] = 100_000
    assert server.admitted() == ["cold 0", "cold 1", "cold 2", "cold 3", "ended 3"]


def test_a_next_turn_whose_history_is_evicted_while_it_waits_passes_nobody():
    server = crowded(Server().learn(10), spare=5 * SIZE)
    server.arrive("ended 3", 1)
    assert server.admitted() == ["cold 0", "ended 3"]
    server.cached["ended 3"] = 200
    assert server.admitted() == ["cold 0"]


def test_an_aborted_next_turn_holds_no_more_room_than_its_history():
    server = crowded(Server().learn(10), spare=7 * SIZE + 50)
    server.queue.remove(server.arrive("ended 3", 1))
    assert server.admitted() == ["cold 0", "cold 1"] and not server.conversations.warm


def test_a_lone_request_does_not_yield_to_an_aborted_one():
    server = crowded(Server().learn(10), ended=1, cold=0, spare=2 * SIZE + 50)
    aborted = server.arrive("ended 0", 1)
    server.arrive("cold")
    server.queue.remove(aborted)
    assert server.admitted() == ["cold"] and not server.conversations.warm


def test_rejected_requests_are_not_kept():
    server = crowded(Server(), ended=100, cold=3)
    for index in range(100):
        server.queue.remove(server.arrive(f"ended {index}", 1))
    assert len(server.conversations.warm) <= 4


def test_a_turn_that_is_tried_again_still_has_its_history():
    server = crowded(Server().learn(10), spare=0)
    server.queue.remove(server.arrive("ended 3", 1))
    server.admitted()
    request = server.arrive("ended 3", 1)
    assert server.admitted() == ["cold 0", "ended 3"] and server.turns[request].own_tokens > HISTORY


def test_a_small_request_goes_with_the_warm_ones():
    server = crowded(Server().learn(10), spare=0)
    server.arrive("small", tokens=100)
    assert server.admitted() == ["cold 0", "small"]


def test_a_short_question_on_a_long_document_is_not_small():
    server = Server().learn(10)
    server.serve("on a", document="a")
    crowded(server, spare=0).arrive("question", tokens=100, document="a")
    assert server.admitted() == ["cold 0"]


def test_short_prompts_behind_a_system_prompt_are_not_taken_for_a_conversation():
    server = Server(system=2000)
    server.serve("long")
    server.serve("short", tokens=0)
    server.arrive("another", tokens=0)
    assert not server.conversations.warm


def test_a_request_yields_for_at_most_twice_the_work_that_was_queued_ahead_of_it():
    server = crowded(Server().learn(100), spare=0)
    work = 1100 * (1 / 250 + OUTPUT / 100_000)  # of a request of the mean length
    assert server.admitted() == ["cold 0"]
    server.conversations.note_start(None, round(250 * 1.8 * work))
    assert server.admitted() == ["cold 0"]
    server.step += round(0.4 * work)
    assert server.admitted() == ["cold 0", "cold 1"]


def test_an_idle_server_takes_the_first_request_in_any_case():
    server = crowded(Server().learn(10), spare=0)
    del server.queue[0]
    assert server.admitted() == [] and server.admitted(is_idle=True) == ["cold 1"]


@pytest.mark.parametrize("news", ["a next turn", "the deadline"])
def test_a_queue_that_yields_is_looked_at_again_on(news):
    server = crowded(Server().learn(10), spare=0)
    del server.queue[0]
    server.admitted()
    server.arrive("cold 9")
    assert server.is_held()
    if news == "a next turn":
        server.arrive("ended 0", 1)
    else:
        server.step += 20
    assert not server.is_held()


def test_waiting_requests_keep_their_documents_cached_the_first_in_line_longest():
    server = Server(system=500)
    for document in "abc":
        server.serve(f"on {document}", document=document)
    wanting = [server.arrive("first", document="a"), server.arrive("second", document="b")]
    server.arrive("only the system prompt")
    server.admitted()
    server.admitted()
    assert server.looked_up == wanting[::-1]
    server.step += 16
    server.admitted()
    assert server.looked_up == 2 * wanting[::-1]
