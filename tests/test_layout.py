"""The package's folders and imports are those that `docs/architecture.md` draws."""

import ast
import re
from graphlib import TopologicalSorter

from tests.rig.tools import ROOT

PACKAGE = ROOT / "fusedpool"
DRAWN = re.findall(r"^  (\w+)/ ", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)  # from the top down
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in inner}
    return found & MODULES.keys()


def height(module):
    folder = module.split(".")[1] if "." in module else "admission"  # The top of the package hands on its names.
    return 0 if folder == "__main__" else -DRAWN.index(folder)


def test_every_folder_is_drawn():
    assert sorted(DRAWN) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_a_folder_imports_only_from_those_below_it():
    assert [(one, other) for one in MODULES for other in imports_of(one) if height(other) > height(one)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()) == set(MODULES)
