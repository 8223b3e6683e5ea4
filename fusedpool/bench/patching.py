"""Wraps a method of SGLang, torch or Triton for the life of the process."""

from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` run in place of a method."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
