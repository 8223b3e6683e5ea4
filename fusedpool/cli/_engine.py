"""`fusedpool bench --engine`."""

import json
from dataclasses import asdict
from typing import Any

import torch
import typer

from fusedpool.bench import engine
from fusedpool.bench.runner import describe_device
from fusedpool.cli._terminal import InputError, print_error, print_json, print_lines
from fusedpool.sglang import status

_COLUMNS = {
    "allocator_ms": ("allocator ms", ",.1f"),
    "launches": ("launches", ","),
    "host_syncs": ("syncs", ","),
    "steps": ("steps", ","),
    "retractions": ("retractions", ","),
    "wall_s": ("whole run s", ".1f"),
}


def bench_engine(model: str, settings: list[str], device: torch.device, backend: str, *, as_json: bool) -> None:
    server = {"device": device.type, "base_gpu_id": device.index or 0, **dict(map(_parse, settings))}
    if status.untested(status.sglang_version()):
        raise InputError(f"--engine needs SGLang and the plugin: {status.describe()}")
    try:
        costs = engine.compare(model, server, backend)
    except engine.EngineFailed as error:
        print_error(str(error))
        raise typer.Exit(1) from None
    hardware = describe_device(device)
    if as_json:
        engines = {name: asdict(cost) for name, cost in costs.items()}
        print_json({"device": str(device), "hardware": hardware, "model": model, "server": server, **engines})
        return
    lines = [
        f"{device} ({hardware}), {engine.NUM_REQUESTS} requests of {engine.PROMPT_TOKENS} + {engine.NEW_TOKENS} tokens",
        "     " + "".join(f"{title:>14}" for title, _ in _COLUMNS.values()),
        *(
            f"{name:<5}" + "".join(f"{getattr(cost, field):>14{form}}" for field, (_, form) in _COLUMNS.items())
            for name, cost in costs.items()
        ),
    ]
    print_lines(*lines)


def _parse(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        raise InputError(f"--engine-arg takes NAME=VALUE, such as page_size=16, not {setting!r}")
    try:
        return name, json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return name, text
