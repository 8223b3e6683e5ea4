"""SGLang's server arguments, from its own flags."""

import json
import shlex
from typing import Any

from fusedpool.cli._terminal import InputError

_SPELLINGS = {
    "model": "model_path",
    **dict.fromkeys(("tp", "tensor_parallel_size"), "tp_size"),
    **dict.fromkeys(("pp", "pipeline_parallel_size"), "pp_size"),
    **dict.fromkeys(("dp", "data_parallel_size"), "dp_size"),
    **dict.fromkeys(("ep", "expert_parallel_size"), "ep_size"),
}
# The values that the benchmark can serve: it feeds one scheduler, and stands in for one kind of drafting.
_ALLOWED = {
    "dp_size": (1,),
    "nnodes": (1,),
    "disaggregation_mode": ("null", None),
    "speculative_algorithm": ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", None),
}


def server_arguments(flags: str) -> dict[str, Any]:
    server = _from_flags(flags)
    for name, allowed in _ALLOWED.items():
        if server.get(name, allowed[0]) not in allowed:
            choices = " or ".join(map(str, filter(None, allowed)))
            raise InputError(f"the scheduler benchmark cannot run {name}={server[name]}; use {choices}, or omit it")
    return server


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise InputError(f"--server-flags cannot be split into words: {error}") from None


def _from_flags(flags: str) -> dict[str, Any]:
    given: dict[str, list[str]] = {}
    values = None
    for word in split_flags(flags):
        if word.startswith("--"):
            flag, equals, text = word[2:].partition("=")
            name = flag.replace("-", "_")
            values = given[_SPELLINGS.get(name, name)] = [text] if equals else []
        elif values is None:
            raise InputError(f"--server-flags takes SGLang's flags, such as --page-size 16, not {word!r}")
        else:
            values.append(word)
    return {name: _flag_value(name, texts) for name, texts in given.items()}


def _flag_value(name: str, texts: list[str]) -> Any:
    # SGLang parses a flag that holds JSON itself.
    values = [text if name.endswith(("_path", "_name")) or text.startswith("{") else _value(text) for text in texts]
    return values if len(values) > 1 else values[0] if values else True


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text, parse_constant=str)
    except ValueError:
        return text
