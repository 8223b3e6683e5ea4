"""Tells whether the code of SGLang's that a feature relies on has changed, from its source alone.

A feature's `relies_on.toml` lists the code that it replaces, or whose order of effects it assumes. That code must keep
its *fingerprint*, a digest of its syntax tree. All else that the feature names must only keep its *signature*.
`make fingerprints` stores both in `fingerprints.json`. A file is parsed only if its bytes are not the tested release's.
"""

import ast
import copy
import hashlib
import json
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

STORED = Path(__file__).with_name("fingerprints.json")
START_UP = "startup"  # stands for the code that every feature relies on
ALWAYS = "always"  # in place of the traits of the servers that rely on some code
ABSENT = "absent"  # It is stored for an inherited member, so that a new override shows.
ATTRIBUTE, CLASS = "attribute", "class"  # the signatures of what is not a function
EXACT = "="  # begins the signature of a method that is hooked or overridden, which may gain no parameter
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "annotation", "returns"}


def changes(package: Path, feature: str, traits: Collection[str]) -> list[str]:
    """Each `file:name` that differs in the SGLang at `package`, of those that `feature` relies on with these traits."""
    return sorted(for_traits(compare(package)[feature], traits))


def for_traits(places: Mapping[str, Iterable[str]], traits: Collection[str]) -> set[str]:
    """The places that count in a server with these traits. Each is listed under the traits that it needs."""
    return {place for needed in places if set(needed.split()) <= {ALWAYS, *traits} for place in places[needed]}


@cache
def compare(package: Path) -> dict[str, dict[str, list[str]]]:
    """The places that differ in the SGLang at `package`, by feature and then by the traits that they count under."""
    stored = json.loads(STORED.read_text())
    edited = {file: _parse_if_edited(package / file, tested) for file, tested in stored["files"].items()}

    def differs(kind: str, place: str, wanted: str) -> bool:
        file, _, name = place.partition(":")
        if (module := edited[file]) is None:
            return False
        if kind == "fingerprints":
            return fingerprint_of(module, name) != wanted
        return not still_fits(wanted, signature_of(module, name))

    changed: dict[str, dict[str, list[str]]] = {feature: defaultdict(list) for feature in stored["features"]}
    for feature, record in stored["features"].items():
        for kind, tables in record.items():
            for traits, table in tables.items():
                changed[feature][traits] += [place for place in table if differs(kind, place, table[place])]
    return changed


def _parse_if_edited(path: Path, tested_digest: str) -> ast.Module | None:
    """A file that is gone or is not Python defines nothing."""
    try:
        source = path.read_bytes()
        return None if digest(source) == tested_digest else parse(source)
    except (OSError, SyntaxError, ValueError):
        return parse(b"")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about SGLang's escape sequences
        return ast.parse(source)


def find(module: ast.Module, name: str) -> list[ast.AST]:
    """The statements that define a top-level name, or a `Class.member`. `name[:N]` cuts a body to N statements."""
    name, _, count = name.removesuffix("]").partition("[:")
    outer, _, member = name.partition(".")
    nodes = definitions(module.body).get(outer, [])
    if member:
        bodies = (statement for node in nodes if isinstance(node, ast.ClassDef) for statement in node.body)
        nodes = definitions(bodies).get(member, [])
    return [_beginning(node, int(count)) for node in nodes] if count else nodes


def _beginning(node: Any, count: int) -> Any:
    node = copy.copy(node)
    node.body = [statement for statement in getattr(node, "body", ()) if not _does_nothing(statement)][:count]
    return node


def fingerprint_of(module: ast.Module, name: str) -> str:
    nodes = find(module, name)
    return digest(_spelling(nodes).encode()) if nodes else ABSENT


def signature_of(module: ast.Module, name: str) -> str:
    """A function's parameters, with `=` after each that has a default. A property counts as an attribute."""
    outer, _, member = name.partition(".")
    if not (nodes := find(module, name)):
        is_set = any(isinstance(node, ast.ClassDef) and member in attributes(node) for node in find(module, outer))
        return ATTRIBUTE if is_set else ABSENT
    if isinstance(node := nodes[0], ast.ClassDef):
        return CLASS
    if not isinstance(node, ast.FunctionDef) or any("property" in ast.unparse(each) for each in node.decorator_list):
        return ATTRIBUTE
    given = node.args
    words = [arg.arg for arg in (*given.posonlyargs, *given.args)]
    for index in range(len(words) - len(given.defaults), len(words)):
        words[index] += "="
    if given.vararg or given.kwonlyargs:
        words.append("*args" if given.vararg else "*")
    for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        words.append(f"{arg.arg}=" if default else arg.arg)
    return f"({' '.join([*words, '**'] if given.kwarg else words)})"


def still_fits(wanted: str, found: str) -> bool:
    """Whether every call that fitted the `wanted` signature fits the one that was `found`, with the same meaning."""
    if not (wanted.startswith("(") and found.startswith("(")):
        return wanted.removeprefix(EXACT) == found
    old, new = wanted[1:-1].split(), found[1:-1].split()
    positional = list(takewhile(lambda word: not word.startswith("*"), old))
    added = set(new) - set(old) - {"*"}
    return new[: len(positional)] == positional and set(old) <= set(new) and all(word.endswith("=") for word in added)


def definitions(body: Iterable[ast.AST]) -> dict[str, list[ast.AST]]:
    """The statements that bind each name in one scope. A property with a setter has two."""
    found: dict[str, list[ast.AST]] = {}
    for node in statements(body):
        names = []
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = [target.id for target in _targets(node) if isinstance(target, ast.Name)]
        for name in names:
            found.setdefault(name, []).append(node)
    return found


def statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Those of one scope, with those under its `if`, `try`, `with` and loops."""
    for node in body:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for field in ("body", "handlers", "orelse", "finalbody"):
                yield from statements(getattr(node, field, ()))


@lru_cache(maxsize=1)  # One class is asked about several names in a row.
def attributes(owner: ast.ClassDef) -> set[str]:
    """Those that its methods set on `self`."""
    methods = [node for node in statements(owner.body) if isinstance(node, ast.FunctionDef)]
    return {
        target.attr
        for node in statements(statement for method in methods for statement in method.body)
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in _targets(node)
        if isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name) and target.value.id == "self"
    }


def _targets(node: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]


def _spelling(value: Any) -> str:
    """A syntax tree as text, less what cannot change its behaviour. `ast.dump` differs from one Python to the next."""
    if isinstance(value, list):
        return f"[{','.join(_spelling(item) for item in value if not _does_nothing(item))}]"
    if isinstance(value, ast.JoinedStr):
        # Pythons split an f-string's text in different places, and some add empty parts.
        parts = [part.value if isinstance(part, ast.Constant) else f"\0{_spelling(part)}\0" for part in value.values]
        return f"f{''.join(map(str, parts))!a}"
    if not isinstance(value, ast.AST):
        return ascii(value)
    # A field that a later Python adds is empty in code that an earlier one can read.
    fields = sorted((name, field) for name, field in ast.iter_fields(value) if name not in _IGNORED_FIELDS)
    spelt = (f"{name}={_spelling(field)}" for name, field in fields if field is not None and field != [])
    return f"{type(value).__name__}({','.join(spelt)})"


def _does_nothing(node: Any) -> bool:
    """A docstring, `...` or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
