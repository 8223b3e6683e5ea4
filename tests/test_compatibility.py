"""All that the docs of commit 8d3fc53 showed is still there, but for what the changelog retires.

A survey lists facts about today's code, by subject. `released.json` has the facts of the released code that those docs
showed: names, parameters, variables, flags and JSON keys. Each must still be found. Never write it from later code.
"""

import contextlib
import dataclasses
import enum
import inspect
import io
import json
import os
import re
import tempfile
import typing
from functools import partial
from itertools import filterfalse
from pathlib import Path
from unittest import mock

import pytest
import typer

import fusedpool
from fusedpool import cli
from tests.profiles import samples
from tests.rig.project import PROJECT

RELEASED = Path(__file__).with_name("released.json")
VARIABLE = re.compile(r'"(FUSEDPOOL_\w+|XDG_CACHE_HOME|ROCM_PATH|CUDA_HOME)"')
RETIRED = re.compile(r"^fusedpool bench --(engine|overheads):")

# The quickest run that shows each documented JSON output. FOLDER is empty, and PROFILE has kernels, copies and syncs.
QUICK_RUNS = [
    "replay --burst 2x40x4 --model mamba-swa --verify --fit",
    "replay --burst 2x40x4 --model mamba-swa --unified",
    "profile summarize PROFILE",
]
SLOW_RUNS = ["profile run --tool torch --output FOLDER"]


def facts_of_signature(function):
    parameters = inspect.signature(function).parameters.values()
    for place, parameter in enumerate(parameters):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{parameter.name}{default}: {parameter.kind.description}{where}"
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"requires only ({', '.join(required)})"  # So a new parameter must have a default.


def survey_names():
    for name in fusedpool.__all__:
        value = getattr(fusedpool, name)
        if not inspect.isclass(value):
            yield name, list(facts_of_signature(value))
            continue
        ours = [base for base in value.__mro__ if base.__module__.startswith("fusedpool")]
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        facts = [f"has {field}" for field in fields]
        facts += [f"has {field} at {place}" for place, field in enumerate(getattr(value, "_fields", ()))]
        for member in sorted({member for base in ours for member in vars(base)} - {*fields}):
            if member.startswith("_") and member not in ("__init__", "__new__", "__len__", "__contains__"):
                continue
            if callable(getattr(value, member)):
                yield f"{name}.{member}", list(facts_of_signature(getattr(value, member)))
            else:
                facts.append(f"has {member}")
        yield name, ["is a class", *facts]


def survey_environment():
    groups = {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}
    yield "entry points", [f"{group}: {name}" for group, entries in groups.items() for name in entries]
    yield "extras", list(PROJECT["optional-dependencies"])
    source = "".join(path.read_text() for path in Path(fusedpool.__file__).parent.rglob("*.py"))
    yield "variables", sorted(set(VARIABLE.findall(source)))


def survey_commands(command=None, path="fusedpool"):
    command = command or typer.main.get_command(cli.app)
    required = [parameter.opts[0] for parameter in command.params if parameter.required]
    helps = command.context_settings.get("help_option_names", [])
    yield path, [f"requires only ({', '.join(required)})", *helps]
    for place, parameter in enumerate(command.params):
        # From the function's own hints, since typer's releases describe types in different ways.
        hint = typing.get_type_hints(inspect.unwrap(command.callback))[parameter.name]
        kinds = [hint, *typing.get_args(hint)]
        choices = [choice.value for kind in kinds if isinstance(kind, enum.EnumMeta) for choice in kind]
        choices += [arg for kind in kinds if typing.get_origin(kind) is typing.Literal for arg in typing.get_args(kind)]
        is_option = parameter.param_type_name == "option"
        takes = "no value" if getattr(parameter, "is_flag", False) else "a value"
        facts = [f"takes {takes}", f"default {getattr(parameter.default, 'value', parameter.default)!r}"]
        if parameter.multiple or parameter.nargs < 0:
            facts.append("repeats")
        facts += [f"choice {choice}" for choice in choices]
        for name in [*parameter.opts, *parameter.secondary_opts] if is_option else [f"argument {place}"]:
            yield f"{path} {name}", facts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from survey_commands(subcommand, f"{path} {name}")


def survey_json(words):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.dict(os.environ, FUSEDPOOL_TUNED_DIR=str(folder), TRITON_INTERPRET="0"))
        if "PROFILE" in words:
            samples.write_nsys(folder)
        code, out, error = run([str(folder) if w in ("FOLDER", "PROFILE") else w for w in words.split()] + ["--json"])
    assert code == 0, error
    yield words, set(key_paths(json.loads(out)))


def key_paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    if path:
        yield path


def run(args):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as error:
        return cli.main(args), out.getvalue(), error.getvalue()


SURVEYS = {
    "names": survey_names,
    "environment": survey_environment,
    "commands": survey_commands,
    **{words: partial(survey_json, words) for words in QUICK_RUNS + SLOW_RUNS},
}


@pytest.mark.parametrize(
    "survey", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_RUNS else name for name in SURVEYS]
)
def test_nothing_that_was_documented_is_removed_or_changed(survey):
    found, released = dict(SURVEYS[survey]()), json.loads(RELEASED.read_text())[survey]
    lost = [f"{name}: {fact}" for name, facts in released.items() for fact in facts if fact not in found.get(name, ())]
    assert not list(filterfalse(RETIRED.search, lost))
