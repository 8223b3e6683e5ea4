"""Serves a model of any size from its config alone, with no layers, no processor, and KV memory only where written."""

import mmap
import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_loader.loader import DummyModelLoader
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.utils import device as devices
from transformers import AutoConfig, PretrainedConfig

from fusedpool.bench.patching import around
from fusedpool.bench.placement import place_on_device

_LARGE_BYTES = 1 << 22
_MAP_NORESERVE = 0x4000  # Linux's, which Python names only from 3.13


class _NoLayers(torch.nn.Module):
    """What the pools ask of a model: its window, and the layers of this pipeline stage."""

    def __init__(self, model_config: Any) -> None:
        super().__init__()
        model_class, _ = get_model_architecture(model_config)
        self.config, text_config = model_config.hf_config, model_config.hf_text_config
        with suppress(AttributeError):  # SGLang then takes the window from the config.
            unbuilt = SimpleNamespace(config=self.config, text_config=text_config)
            window = model_class.get_attention_sliding_window_size(unbuilt)
            self.get_attention_sliding_window_size = lambda: window
        if (parallel := get_parallel()).pp_size > 1:
            stage = get_pp_indices(model_config.num_hidden_layers, parallel.pp_rank, parallel.pp_size)
            self.start_layer, self.end_layer = stage

    def set_eagle3_layers_to_capture(self, layers: Any) -> None:
        pass


def install(*, unified: bool) -> None:
    DummyModelLoader.load_model = lambda _, *, model_config, device_config: _NoLayers(model_config)
    EagleDraftWorker.init_lm_head = lambda _: None
    read_any_config()
    around(TokenizerManager, "init_tokenizer_and_processor", _without_processor)
    around(KVCacheConfigurator, "configure", _with_untouched_memory)
    # Unified memory does write its pages, as it hands them out, so both sides' pools must fit the machine.
    room = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 3 if unified else 1 << 44
    devices.get_free_cpu_memory = lambda: room


def read_any_config() -> None:
    around(AutoConfig, "from_pretrained", _read_config)


def _read_config(from_pretrained: Any, path: str, **options: Any) -> Any:
    """A type of config that transformers does not know is read field by field."""
    try:
        return from_pretrained(path, **options)
    except ValueError as error:
        if "does not recognize this architecture" not in str(error):
            raise
        return PretrainedConfig.from_pretrained(path, **options)


def _without_processor(init: Any, manager: Any) -> None:
    with patch.object(manager.model_config, "is_multimodal", False):
        init(manager)


def _with_untouched_memory(configure: Any, *args: Any, **kwargs: Any) -> Any:
    zeros = torch.zeros

    def untouched_zeros(*args: Any, **kwargs: Any) -> torch.Tensor:
        like = zeros(*args, **{**kwargs, "device": "meta", "pin_memory": False})
        if like.nbytes < _LARGE_BYTES or like.dtype in (torch.int32, torch.int64):
            return zeros(*args, **kwargs)
        pages = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return place_on_device(torch.frombuffer(pages, dtype=like.dtype).view(like.shape))

    with patch.object(torch, "zeros", untouched_zeros):
        return configure(*args, **kwargs)
