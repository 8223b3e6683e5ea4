from collections.abc import Callable
from types import ModuleType
from typing import Any

class Guarded:
    def __init__(self, method: Callable[..., Any], ranged: Callable[..., Any], ranges: ModuleType, /) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
