"""A race's traffic, and the clients that send it."""

import asyncio
import random
from typing import NamedTuple

from tests.gpu_check.engines.models import TOKENS

_CHAT_ASKS_FOR = 4096
_FOLLOW_UP_TOKENS = 100


class Traffic(NamedTuple):
    """Clients that all begin at once. Lengths are drawn within half of these means."""

    purpose: str
    count: int  # of clients
    prompt_tokens: int
    new_tokens: int
    chat: bool = False  # Each asks for 4,096 tokens, and stops early. Otherwise it asks for just what it writes.
    samples: int = 1  # clients that send the same prompt
    turns: int = 1  # A next turn follows at once, with the history and a few tokens more.

    def __str__(self):
        clients = f"{self.count} clients" + (f" of {self.turns} turns" if self.turns > 1 else "")
        clients += f", {self.samples} to a prompt" if self.samples > 1 else ""
        return f"{self.purpose}; {clients}, with about {self.prompt_tokens} tokens in and {self.new_tokens} out"


class Ticket(NamedTuple):
    """What a request's id tells the scheduler."""

    client: int
    turn: int
    count: int  # of clients in its round
    stop_at: int  # the length at which the model is made to stop, or 0
    profile: str  # "none", "host" or "device"

    def __str__(self):
        return "-".join(map(str, self))

    @classmethod
    def of(cls, req):
        *numbers, profile = req.rid.split("-")
        return cls(*map(int, numbers), profile)


class Turn(NamedTuple):
    says: list[int]
    new_tokens: int


def scripts(traffic, seed):
    """Each client's turns."""
    rng = random.Random(seed)

    def near(mean):
        return rng.randrange(mean // 2, mean * 3 // 2)

    def text(mean):
        return rng.choices(TOKENS, k=near(mean))

    def script(prompt):
        follow_ups = [text(_FOLLOW_UP_TOKENS) for _ in range(traffic.turns - 1)]
        return [Turn(says, near(traffic.new_tokens)) for says in [prompt, *follow_ups]]

    prompts = [text(traffic.prompt_tokens) for _ in range(0, traffic.count, traffic.samples)]
    return [script(prompts[client // traffic.samples]) for client in range(traffic.count)]


def send(engine, traffic, seed, profile):
    """Serves one round, and returns what the clients saw."""

    async def converse(client, script):
        history, answers = [], []
        for number, turn in enumerate(script):
            exact = {"max_new_tokens": turn.new_tokens, "ignore_eos": True}
            sampling = {"temperature": 0} | ({"max_new_tokens": _CHAT_ASKS_FOR} if traffic.chat else exact)
            ticket = Ticket(client, number, traffic.count, turn.new_tokens if traffic.chat else 0, profile)
            history = history + turn.says
            answers.append(await engine.async_generate(input_ids=history, sampling_params=sampling, rid=str(ticket)))
            history = history + answers[-1]["output_ids"]
        return answers

    async def everyone():
        return await asyncio.gather(*(converse(*pair) for pair in enumerate(drawn)))

    drawn = scripts(traffic, seed)
    answers = [answer for answers in engine.loop.run_until_complete(everyone()) for answer in answers]
    return {
        "tokens": sum(len(answer["output_ids"]) for answer in answers),
        "tokens_wanted": sum(turn.new_tokens for script in drawn for turn in script),
        "retractions": sum(answer["meta_info"].get("num_retractions", 0) for answer in answers),
    }
