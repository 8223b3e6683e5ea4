"""Servers with adapters, images or embeddings, and their clients. For forked processes."""

import json
import random
from itertools import pairwise
from typing import NamedTuple

from tests.sglang import client
from tests.sglang.engines import around, model_path
from tests.sglang.forked import STRICT_CHECKS, run_forked

ROOMY = {"max_total_tokens": 8192, "max_running_requests": 32}
_IMAGE_SIDE, _IMAGE_TOKENS = 32, 256
_IMAGE_START, _IMAGE, _IMAGE_END = 509, 510, 511
IMAGE_SERVER = {"enable_multimodal": True, "skip_tokenizer_init": False, "attention_backend": "triton"}


def ask(model, question, *calls, prepare=None, env=None, **server):
    """What `question(engine, model, *arguments)` returns, for the arguments of each of `calls` in turn."""
    env = {"FUSEDPOOL_STRICT": "1", **STRICT_CHECKS, **(env or {})}
    return run_forked(_ask, str(model), question, calls, ROOMY | server, prepare, env=env)[0]


def _ask(model, question, calls, server, prepare):
    answers = []
    client.Client.ask = lambda asker: answers.extend(question(asker.engine, model, *each) for each in calls)
    client.count_matches = lambda model, answers: 0  # Each question has an oracle of its own.
    client.serve(model, ["ask"], 0, 0, server, prepare=prepare)
    return answers


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 500), k=count)


def _arriving_together(count):
    return [f"{place}/{count}" for place in range(count)]


class Answers(NamedTuple):
    wrong: list[int]  # the places of the requests that transformers would answer otherwise
    hits: list[int]  # each request's, in tokens


def _answers(right, results):
    wrong = [place for place, is_right in enumerate(right) if not is_right]
    return Answers(wrong, [result["meta_info"].get("cached_tokens") for result in results])


def _generate(engine, num_tokens, **inputs):
    count = len(inputs.get("input_ids") or inputs["prompt"])
    sampling = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    return engine.generate(sampling_params=sampling, return_logprob=True, rid=_arriving_together(count), **inputs)


def _is_right(oracle, prompt, result, **inputs):
    """By its tokens, and by their logprobs, which show a smaller error."""
    import torch

    output = result["output_ids"]
    best = oracle(torch.tensor([prompt + output]), **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    return best.indices.tolist() == output and _is_close(logprobs, best.values)


def _is_close(values, expected):
    import torch

    return len(values) == len(expected) and torch.allclose(torch.tensor(values), expected, atol=1e-3)


def _oracle(model):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model_path(model))


# Adapters


def save_adapters(model, folder, names):
    """Each adds to the model's attention outputs. Beside it lies a model with the sums as its weights."""
    import torch
    from safetensors.torch import save_file

    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    for name in names:
        merged, factors = _oracle(model), {}
        for layer, module in merged.named_modules():
            if layer.endswith("o_proj"):
                down, up = torch.randn(8, module.in_features) / 4, torch.randn(module.out_features, 8) / 4
                factors[f"base_model.model.{layer}.lora_A.weight"] = down
                factors[f"base_model.model.{layer}.lora_B.weight"] = up
                module.weight.data += up @ down
        merged.save_pretrained(folder / f"{name} merged")
        (folder / name).mkdir()
        save_file(factors, folder / name / "adapter_model.safetensors")
        (folder / name / "adapter_config.json").write_text(json.dumps(config))


def adapter_server(folder, names):
    return {"enable_lora": True, "lora_backend": "torch_native", "lora_paths": [f"{n}={folder / n}" for n in names]}


def pin_nothing():
    """SGLang's LoRA asks for pinned memory, which torch lacks on a CPU."""
    import torch
    from sglang.srt.model_executor.model_runner import ModelRunner

    def unpinned(init_lora_manager, runner):  # Any sooner, this would spoil the loading of models.
        for name in ("tensor", "zeros"):
            around(torch, name, lambda make, *args, pin_memory=False, **kwargs: make(*args, **kwargs))
        return init_lora_manager(runner)

    around(ModelRunner, "init_lora_manager", unpinned)


def under_adapters(engine, model, folder, prompts, names, num_tokens):
    results = _generate(engine, num_tokens, input_ids=prompts, lora_path=names)
    oracles = {name: _oracle(folder / f"{name} merged" if name else model) for name in set(names)}
    asked = zip(names, prompts, results, strict=True)
    return _answers([_is_right(oracles[name], prompt, result) for name, prompt, result in asked], results)


# Images


def save_gemma3(folder):
    """With a processor whose words are the numbers of their tokens."""
    import tokenizers
    import torch
    import transformers

    from tests.sglang.rig.make_models import BASE, WINDOW_LAYERS

    text = BASE | {"layer_types": WINDOW_LAYERS, "sliding_window": 800, "query_pre_attn_scalar": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision["hidden_act"] = "quick_gelu"  # SGLang uses it whatever this says.
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": _IMAGE_SIDE, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=_IMAGE_TOKENS,
        boi_token_index=_IMAGE_START,
        image_token_index=_IMAGE,
        eoi_token_index=_IMAGE_END,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.lm_head.weight.data /= 4  # It is tied to the embeddings, and would repeat each token with certainty.
    model.save_pretrained(folder)
    marks = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    words = ["<pad>", *map(str, range(1, _IMAGE_START)), *marks.values()]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", extra_special_tokens=marks
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": _IMAGE_SIDE, "width": _IMAGE_SIDE})
    transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=_IMAGE_TOKENS).save_pretrained(folder)


def _masked_attention(q, k, v, out, k_pool, v_pool, q_starts, kv_starts, slots, masks, _, mask_starts, *__, **___):
    import torch

    for place, (start, end) in enumerate(pairwise(q_starts.tolist())):
        cached = slots[kv_starts[place] : kv_starts[place + 1]]
        pairs = (k_pool, k), (v_pool, v)
        keys, values = (torch.cat([pool.flatten(0, -3)[cached], new[start:end]]) for pool, new in pairs)
        mask = masks[mask_starts[place] : mask_starts[place + 1]].view(end - start, len(keys))
        by_head = (tensor.transpose(0, 1) for tensor in (q[start:end], keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True)
        out[start:end] = attended.transpose(0, 1)


def attend_within_images():
    """Only SGLang's Triton attention takes Gemma 3's masks. Torch does its sums, in a window longer than any prompt."""
    from sglang.kernels.ops.attention import extend_attention
    from sglang.srt.models.gemma3_mm import Gemma3ForConditionalGeneration

    from tests.sglang.set_ups import draft_in_triton

    def as_published(load_weights, model, weights):
        """Transformers now saves the vision tower under shorter names than SGLang reads."""
        renamed = ((name.replace("vision_tower.", "vision_tower.vision_model."), weight) for name, weight in weights)
        return load_weights(model, renamed)

    around(Gemma3ForConditionalGeneration, "load_weights", as_published)
    draft_in_triton()
    extend_attention.extend_attention_fwd = _masked_attention


def about_images(engine, model, questions):
    """A question is tokens, the seed of an image, and more tokens."""
    import torch
    import transformers
    from PIL import Image

    texts = [" ".join(map(str, [*before, "<start_of_image>", *after])) for before, _, after in questions]
    pixels = (random.Random(seed).randbytes(3 * _IMAGE_SIDE**2) for _, seed, _ in questions)
    images = [Image.frombytes("RGB", (_IMAGE_SIDE, _IMAGE_SIDE), each) for each in pixels]
    results = _generate(engine, 4, prompt=texts, image_data=images)
    oracle = transformers.Gemma3ForConditionalGeneration.from_pretrained(model)
    processor, right = transformers.AutoProcessor.from_pretrained(model), []
    for text, image, result in zip(texts, images, results, strict=True):
        inputs, output = processor(image, text, return_tensors="pt"), result["output_ids"]
        kinds = torch.nn.functional.pad(inputs.token_type_ids, (0, len(output)))
        prompt = inputs.input_ids[0].tolist()
        right.append(_is_right(oracle, prompt, result, pixel_values=inputs.pixel_values, token_type_ids=kinds))
    return _answers(right, results)


# Embeddings and readouts


def save_bert(folder):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=512, initializer_range=0.3, position_embedding_type="absolute", **sizes)
    transformers.BertModel(config).save_pretrained(folder)


def embeddings(engine, model, prompts):
    """Each should be the hidden state of its prompt's first token."""
    import torch
    import transformers
    from sglang.srt.managers.io_struct import EmbeddingReqInput

    request = EmbeddingReqInput(input_ids=prompts, rid=_arriving_together(len(prompts)))
    results = engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(request, None)))
    oracle = transformers.AutoModel.from_pretrained(model_path(model))
    states = (oracle(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in prompts)
    pairs = zip(results, states, strict=True)
    return _answers([_is_close(result["embedding"], state / state.norm()) for result, state in pairs], results)


def readouts(engine, model, prompts, wants):
    """A request wants its prompt's "states", or its logprobs from a place on, or None of those."""
    import torch

    options = {
        "return_hidden_states": [want == "states" for want in wants],
        "logprob_start_len": [want if isinstance(want, int) else -1 for want in wants],
    }
    results = _generate(engine, 4, input_ids=prompts, **options)
    oracle = _oracle(model)

    def is_right(prompt, want, result):
        expected, given = oracle(torch.tensor([prompt]), output_hidden_states=True), result["meta_info"]
        if want == "states":
            return _is_close(given["hidden_states"][0], expected.hidden_states[-1][0])
        if isinstance(want, int):
            logprobs = expected.logits[0].log_softmax(-1)[range(want, len(prompt) - 1), prompt[want + 1 :]]
            return _is_close([entry[0] for entry in given["input_token_logprobs"][1:]], logprobs)
        return _is_right(oracle, prompt, result)

    return _answers(map(is_right, prompts, wants, results), results)


def pooled_last(engine, model, prompts, places):
    """The last request is read out at these places of its prompt. Gives each request's hit."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(
        input_ids=prompts,
        rid=_arriving_together(len(prompts)),
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        token_ids_logprob=[3],
        token_indices_to_pool=[None] * (len(prompts) - 1) + [places],
    )
    results = engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(request, None)))
    return [result["meta_info"]["cached_tokens"] for result in results]
