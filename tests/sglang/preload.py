"""Imports all that an engine needs, once, in the process that the others are forked from."""

import atexit
import gc
import importlib
import logging
import os
import warnings

from tests.sglang.forked import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before torch is imported
importlib.import_module("tests.sglang.stand_ins").install_kernels()
logging.disable(logging.WARNING)  # of each model that cannot run on a CPU
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for module in ("entrypoints.engine", "managers.scheduler"):
        importlib.import_module(f"sglang.srt.{module}")
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()
    for model in ("llama", "olmo3", "qwen3_next"):  # the oracles
        importlib.import_module(f"transformers.models.{model}.modeling_{model}")
logging.disable(logging.NOTSET)
gc.freeze()  # SGLang collects several times as it starts.
atexit.register(os._exit, 0)  # Triton would list each frozen object as a leak.
