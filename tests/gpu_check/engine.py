"""`python -m tests.gpu_check.engine DEVICE SET_UP`: a tiny model must give the same tokens on fusedpool as on stock.

Both engines overlap scheduling with the forward pass, and on a GPU they decode in CUDA graphs. Their pools are roomy
and requests arrive together, so they run the same batches and round alike.
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from fusedpool.bench.scheduler.set_ups import BUILT_IN
from fusedpool.sglang.status import DISABLE, STRICT
from tests.sglang import engines, forked

SIDES = {"stock": {DISABLE: "1"}, "ours": {DISABLE: "0", STRICT: "1"}}
_REQUESTS, _WAVES = 8, 3
# Widths that GPU kernels are built for, a short window, and weights large enough that every cached token matters.
_MODEL = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.15}
_WHERE_PRESENT = {
    "sliding_window": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_ON_GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "attention_backend": "triton",  # NVIDIA and AMD both have it.
    "cuda_graph_max_bs_decode": _REQUESTS,
    "disable_prefill_cuda_graph": True,  # Those take long to capture.
}
_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_SWA_EVICTION_INTERVAL": "8",
}


def make_model(set_up, folder):
    import torch
    import transformers

    config = BUILT_IN[set_up].configs["model_path"]
    config = {**config, **_MODEL, **{name: size for name, size in _WHERE_PRESENT.items() if name in config}}
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)


def serve(device, set_up, folder, side):
    """Call in a process of its own, with the model in `folder`. Leaves what it saw there."""
    os.environ.update(_ENVIRONMENT | SIDES[side])
    from sglang.srt.entrypoints.engine import Engine

    inside = folder / f"{side}.scheduler"

    class Watched(Engine):
        run_scheduler_process_func = staticmethod(partial(_run_scheduler, inside))

    server = {**engines.SERVER, "swa_full_tokens_ratio": 1.0, "max_mamba_cache_size": 64, "random_seed": 0}
    engine = Watched(model_path=str(folder), **server | BUILT_IN[set_up].server | ({} if device == "cpu" else _ON_GPU))
    try:
        outputs = _converse(engine)
        while not engine.flush_cache().success:
            time.sleep(0.05)
        (folder / f"{side}.seen").write_text(json.dumps({"outputs": outputs, **json.loads(inside.read_text())}))
    finally:
        engine.shutdown()


def _converse(engine):
    """Each wave has a second turn, which hits the prefix cache. Later waves push earlier ones out, and reuse pages."""
    rng, outputs = random.Random(0), []
    for _ in range(_WAVES):
        prompts = [rng.choices(range(3, 512), k=rng.randrange(30, 80)) for _ in range(_REQUESTS)]
        for _turn in range(2):
            sampling = [
                {"temperature": 0, "max_new_tokens": rng.randrange(16, 32), "ignore_eos": True} for _ in prompts
            ]
            answers = [answer["output_ids"] for answer in engine.generate(input_ids=prompts, sampling_params=sampling)]
            prompts = [[*prompt, *answer, 7] for prompt, answer in zip(prompts, answers, strict=True)]
            outputs += answers
    return outputs


def _run_scheduler(path, *args, **kwargs):
    """SGLang's own, which writes what it has done to `path` when its cache is flushed."""
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.runtime_context import get_schedule

    from fusedpool.sglang.rank import queues_of

    batches, replays = [], []

    def noting(run_batch, scheduler, batch, *args, **kwargs):
        batches.append([batch.batch_size(), batch.extend_num_tokens if batch.forward_mode.is_extend() else 0])
        result = run_batch(scheduler, batch, *args, **kwargs)
        replays.append(bool(result.can_run_cuda_graph))
        return result

    def reporting(flush_cache, scheduler, *args, **kwargs):
        if scheduler.is_fully_idle():
            allocator = scheduler.token_to_kv_pool_allocator
            figures = allocator.rank.figures() if queues_of(allocator) else None
            for queue in queues_of(allocator):
                queue.settle()
                queue.pool.audit()
            seen = {"batches": batches, "replays": sum(replays), "overlap": get_schedule().launches_before_result}
            path.write_text(json.dumps({**seen, "fusedpool": figures}))
        return flush_cache(scheduler, *args, **kwargs)

    engines.around(Scheduler, "run_batch", noting)
    engines.around(Scheduler, "flush_cache", reporting)
    run_scheduler_process(*args, **kwargs)


def problems(device, stock, ours):
    """Why these two runs do not show that fusedpool serves rightly, if they do not."""
    wrong = sum(theirs != own for theirs, own in zip(stock["outputs"], ours["outputs"], strict=True))
    excuse = "; so do the batches, so rounding may be the cause" * (stock["batches"] != ours["batches"])
    variety = len({token for output in stock["outputs"] for token in output})
    faults = ours["fusedpool"] and ours["fusedpool"]["faults"]
    checks = {
        f"{wrong} of {len(stock['outputs'])} answers differ from stock's{excuse}": wrong,
        f"stock wrote only {variety} different tokens, too few to show a wrong page": variety < 50,
        "SGLang did not load the plugin": not ours["fusedpool"],
        "the plugin served on stock's side too": stock["fusedpool"],
        f"the pools met faults: {faults}": faults,
        "scheduling did not overlap": not ours["overlap"],
        "no CUDA graph was replayed": device != "cpu" and not ours["replays"],
    }
    return [problem for problem, is_so in checks.items() if is_so]


def main(device, set_up):
    if device == "cpu":
        os.environ.update(forked.ENVIRONMENT)
    with tempfile.TemporaryDirectory() as name:
        make_model(set_up, folder := Path(name))
        spawn = multiprocessing.get_context("spawn")
        running = [spawn.Process(target=serve, args=(device, set_up, folder, side)) for side in SIDES]
        for process in running:
            process.start()
        for process in running:
            process.join()
        if failed := [side for side in SIDES if not (folder / f"{side}.seen").exists()]:
            sys.exit(f"error: the engine failed on this side: {', '.join(failed)}")
        stock, ours = (json.loads((folder / f"{side}.seen").read_text()) for side in SIDES)
    print(f"{len(ours['batches'])} passes, {ours['replays']} of them in a CUDA graph; fusedpool: {ours['fusedpool']}")
    if found := problems(device, stock, ours):
        sys.exit(f"error: {'; '.join(found)}")
    print(f"all {sum(map(len, ours['outputs']))} tokens of {len(ours['outputs'])} answers are stock's")


if __name__ == "__main__":
    main(*sys.argv[1:])
