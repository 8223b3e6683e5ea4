"""Keeps the kernels' volatile loads volatile on AMD.

Triton's AMD back end drops the flag up to 3.8, so such a load may be served by a cache, even the scalar one, which
stores do not update. 3.9 still drops it from loads that it makes buffer loads. Every version honours the `.cv` cache
modifier, which NVIDIA's assembler refuses on a volatile load. So it is added here, and not in the kernels.
"""

from types import ModuleType
from typing import Any

import triton.language as tl
from triton.compiler import ASTSource


def _load(*args: Any, _semantic: Any = None, **options: Any) -> Any:
    if options.get("volatile"):
        options["cache_modifier"] = ".cv"
    return tl.load(*args, _semantic=_semantic, **options)


_language = ModuleType(tl.__name__)
vars(_language).update(vars(tl), load=tl.core.builtin(_load))


class AmdSource(ASTSource):  # type: ignore[misc]
    def hash(self) -> str:
        return f"{super().hash()}-cv"  # Or Triton's cache could give a kernel that was built without it.

    def make_ir(self, target: Any, options: Any, codegen_fns: Any, module_map: Any, context: Any) -> Any:
        # Triton's back ends use this map to give kernels their own `libdevice`.
        return super().make_ir(target, options, codegen_fns, {**module_map, tl.__name__: _language}, context)
