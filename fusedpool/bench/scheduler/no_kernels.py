"""Lets SGLang be imported for a CPU, whichever build of its kernel library is installed."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_LIBRARY = "sgl_kernel"
_OPTIONAL = "scalar_type"  # SGLang has its own, for where the library lacks this.
_LOOKED_UP_AT_IMPORT = ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu")


def _absent(name: str) -> Any:
    if name.startswith("__") or name == _OPTIONAL:
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"this set-up calls {_LIBRARY}.{name}, which the benchmark has no stand-in for")

    return refuse


class _EmptyLibrary(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        library, _, inner = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if library == _LIBRARY and inner != _OPTIONAL else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _absent


def install() -> None:
    """Call before SGLang is imported."""
    sys.meta_path.insert(0, _EmptyLibrary())
    for name in _LOOKED_UP_AT_IMPORT:
        setattr(torch.ops.sgl_kernel, name, _absent(name))
