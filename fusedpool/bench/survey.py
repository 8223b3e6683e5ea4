"""`python -m fusedpool.bench.survey MODEL FLAGS...`: prints, as JSON, which features such a server would use.

SGLang itself resolves the flags, for this machine's GPU or else for an H100. No weights are read, and no pool is built.
"""

import json
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from fusedpool.bench.scheduler.worker import hide_kernel_library


def survey(model: str, flags: list[str]) -> dict[str, str | None]:
    """Why each feature is off, or None where it would serve."""
    if not (has_gpu := torch.cuda.is_available()):
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"  # With no device at all, SGLang would not know MXFP4 and its like.
        hide_kernel_library()
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.runtime_context import get_context
    from sglang.srt.server_args import prepare_server_args

    from fusedpool.bench.scheduler import config_only, cpu_server
    from fusedpool.sglang.startup.selection import Selection

    config_only.read_any_config()
    with nullcontext() if has_gpu else cpu_server.as_on_h100():
        arguments = prepare_server_args(["--model-path", model, "--device", "cuda", *flags])
        arguments.resolve_once()
        get_context().set_server_args(arguments)
        config, selection = model_config_of(arguments), Selection()
        selection.choose(
            SimpleNamespace(
                device="cuda",
                model_config=config,
                is_hybrid_swa=config.is_hybrid_swa,
                mambaish_config=mambaish_config(config),
            )
        )
    return {**dict.fromkeys(selection.on), **selection.off}


if __name__ == "__main__":
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SGLang prints as it is imported.
    with answer:
        json.dump(survey(sys.argv[1], sys.argv[2:]), answer)
