"""The SGLang plugin. All of it is private, and `status`, `fingerprint` and `plugin` need no SGLang."""

from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]  # a hook, or the method of SGLang's that it wraps
