"""python -m tests.sglang.run_engine SPEC: a real sglang.Engine on CPU, its greedy tokens held against transformers.

SPEC is JSON: `model`, `server` (arguments), `scripts` (names from below, run in turn), `count` requests of `new`
tokens, and `report`, the file to write.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_CHECK_KV_PAGE_INVARIANTS": "1",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
}
SERVER = {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 2048,
    "max_running_requests": 8,
    "context_length": 512,
    "mem_fraction_static": 0.5,
    "log_level": "info",
}


def model_path(name):
    return str(Path(sys.prefix, "models", name))


def count_matches(model, answers):
    """How many (prompt, output) pairs are what transformers would have generated."""
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(model_path(model))
    with torch.no_grad():
        return sum(
            oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == output
            for prompt, output in answers
        )


class Client:
    def __init__(self, engine, count, new):
        self.engine, self.count = engine, count
        self.sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        self.random = random.Random(0)
        self.answers, self.details = [], []

    def tokens(self, count):
        return [self.random.randrange(3, 512) for _ in range(count)]

    def generate(self, prompts):
        results = self.engine.generate(input_ids=prompts, sampling_params=self.sampling)
        return [self.keep(prompt, result) for prompt, result in zip(prompts, results, strict=True)]

    def keep(self, prompt, result):
        self.answers.append((prompt, result["output_ids"]))
        self.details.append(result["meta_info"])
        return prompt + result["output_ids"]

    def turns(self):
        """Half the requests share a prefix, and a second turn hits the prefix cache."""
        shared = self.tokens(70)
        prompts = [shared[: 70 * (n % 2)] + self.tokens(self.random.randrange(5, 40)) for n in range(self.count)]
        self.generate([[*history, 7, 8, 9] for history in self.generate(prompts)])

    def repeats(self):
        """The same prompts twice, so that drafts from the first answers are accepted."""
        prompts = [self.tokens(35) for _ in range(self.count)]
        self.generate(prompts)
        self.generate(prompts)

    def revisits(self):
        """Prompts come back after others have pushed them off the device."""
        prompts = [self.tokens(128) for _ in range(self.count)]
        self.generate(prompts)
        self.burst()
        self.generate(prompts)

    def burst(self):
        self.generate([self.tokens(128) for _ in range(self.count)])

    def sessions(self):
        """Three streaming sessions take three turns each. One has a turn aborted, and goes on."""
        histories = {self.engine.open_session(4096, streaming=True): [] for _ in range(3)}
        for turn in range(3):
            for session, history in histories.items():
                added = self.tokens(40)
                result = self.engine.generate(
                    input_ids=added, sampling_params=self.sampling, session_params={"id": session}
                )
                histories[session] = self.keep(history + added, result)
            if turn == 1:
                self.abort(self.tokens(20), 200, session_params={"id": session})
        for session in histories:
            self.engine.close_session(session)

    def aborts(self):
        self.abort([self.tokens(60) for _ in range(self.count + 4)], 400)  # more than can run, so some are queued

    def abort(self, prompts, new, **options):
        """Abort everything, once a few tokens have come."""
        sampling = {**self.sampling, "max_new_tokens": new}
        asked = False
        for chunk in self.engine.generate(input_ids=prompts, sampling_params=sampling, stream=True, **options):
            if not asked and chunk["meta_info"]["completion_tokens"] >= 5:
                self.engine.tokenizer_manager.abort_request(abort_all=True)
                asked = True
            if chunk["meta_info"]["finish_reason"]:
                self.details.append(chunk["meta_info"])

    def flush(self):
        time.sleep(0.5)  # The scheduler checks for leaks whenever it is idle.
        while not self.engine.flush_cache().success:
            time.sleep(0.1)


def main():
    spec = json.loads(sys.argv[1])
    os.environ.update({**ENVIRONMENT, **os.environ, "WATCH_REPORT": spec["report"]})
    from sglang.srt.entrypoints.engine import Engine

    from tests.sglang.watch import run_watched_scheduler

    class WatchedEngine(Engine):
        run_scheduler_process_func = staticmethod(run_watched_scheduler)

    engine = WatchedEngine(model_path=model_path(spec["model"]), **{**SERVER, **spec["server"]})
    client = Client(engine, spec["count"], spec["new"])
    for script in (*spec["scripts"], "flush"):
        getattr(client, script)()
    engine.shutdown()

    report = {
        "outputs": [output for _, output in client.answers],
        "matched": count_matches(spec["model"], client.answers),
        "cached": sum(detail.get("cached_tokens", 0) for detail in client.details),
        "loaded_back": sum((detail.get("cached_tokens_details") or {}).get("host", 0) for detail in client.details),
        "retractions": sum(detail.get("num_retractions", 0) for detail in client.details),
        "aborted": sum(detail["finish_reason"]["type"] == "abort" for detail in client.details),
        "drafts_accepted": sum(detail.get("spec_accept_length", 0) > 1 for detail in client.details),
    }
    Path(spec["report"]).write_text(json.dumps(report))


if __name__ == "__mp_main__":  # a process that the engine has spawned
    from tests.sglang.stand_ins import install_kernels

    install_kernels()
elif __name__ == "__main__":
    main()
