"""Tells whether the code of SGLang's that the plugin hooks or relies on has changed, from its source alone.

`fingerprints.json`, which `make fingerprints` writes, has a digest for each such function, class or member. Only the
standard library is imported here, and a file is parsed only if its bytes differ from the tested release's.
"""

import ast
import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

STORED = Path(__file__).with_name("fingerprints.json")
ABSENT = "absent"  # Stored for an inherited member, so that a new override shows.
ATTRIBUTE = "attribute"  # Set on `self`. What the plugin needs of it is that it is there.
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "annotation", "returns"}


def changes(package: Path) -> list[str]:
    """What differs in the SGLang at `package`: each `file:name`, and each file that cannot be read."""
    changed = []
    for file, stored in json.loads(STORED.read_text()).items():
        try:
            source = (package / file).read_bytes()
            if digest(source) != stored["file"]:
                found = fingerprints(parse(source), stored["names"])
                changed += [f"{file}:{name}" for name in found if found[name] != stored["names"][name]]
        except (OSError, SyntaxError, ValueError):
            changed.append(file)
    return changed


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about SGLang's escape sequences
        return ast.parse(source)


def fingerprints(module: ast.Module, names: Iterable[str]) -> dict[str, str]:
    """Each name is a top-level one, or `Class.member`."""
    top = definitions(module.body)
    found = {}
    for name in names:
        outer, _, member = name.partition(".")
        nodes = top.get(outer, [])
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        if member:
            nodes = definitions(statement for node in classes for statement in node.body).get(member, [])
        if nodes:
            found[name] = digest(_spelling(nodes).encode())
        else:
            found[name] = ATTRIBUTE if any(member in attributes(node) for node in classes) else ABSENT
    return found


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
