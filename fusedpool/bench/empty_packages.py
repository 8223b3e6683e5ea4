"""Lets SGLang be imported without its kernel libraries, such as `sgl_kernel`.

This file imports nothing from fusedpool or torch, since the tests load it by itself as Python starts.
"""

from collections.abc import Callable, Collection
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OPTIONAL = "scalar_type"  # SGLang has its own module of this name, for where the library lacks one.


class EmptyPackages(MetaPathFinder, Loader):
    """A finder for `sys.meta_path`. Any name can be imported from `packages`, and raises when it is called.

    `stand_in(name)` may give a function to run in its place.
    """

    def __init__(self, packages: Collection[str], stand_in: Callable[[str], Any] = lambda name: None) -> None:
        self._packages, self._stand_in = packages, stand_in

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package in self._packages and inner != _OPTIONAL else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(self.function, module.__name__)

    def function(self, module: str, name: str) -> Any:
        if name.startswith("__") or name == _OPTIONAL:
            raise AttributeError(name)

        def refuse(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"{module}.{name} is not installed, and has no stand-in")

        return self._stand_in(name) or refuse
