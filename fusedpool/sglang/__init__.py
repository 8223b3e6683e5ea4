"""The SGLang plugin: features that each hook a few of SGLang's methods, or leave them to stock. All of it is private.

`plugin` is the entry point, `startup` decides which of the `features` serve, and `allocators` holds the adapters that
put a pool behind SGLang's allocators.
"""

from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]  # a hook, or the method of SGLang's that it wraps
Hooks = dict[str, Method]  # by the dotted name of what each wraps


def hooks_on(owner: str, *hooks: Method) -> Hooks:
    """`owner` is a class or module under `sglang.srt`. A hook has its target's name, and gets that target first."""
    return {f"sglang.srt.{owner}.{hook.__name__}": hook for hook in hooks}
