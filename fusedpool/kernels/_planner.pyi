from typing import TypeVar

import torch

_Named = TypeVar("_Named", bound=tuple[object, ...])

def plan(
    result: type[_Named],
    verb: int,
    page_size: int,
    table: tuple[int, ...],
    rows: object,
    first: object,
    second: object,
    window: object,
    /,
) -> _Named: ...
def plan_step(
    result: type[_Named],
    windowed: bool,
    page_size: int,
    table: tuple[int, ...],
    rows: object,
    new_lens: object,
    release: object,
    evict: object,
    /,
) -> _Named: ...
def plan_segments(
    segments: tuple[object, ...], device: torch.device, page_size: int, /
) -> tuple[bytes, int] | None: ...
def plan_rows(mirror: bytearray, rows: object, distinct: bool, /) -> tuple[bytes, int, bytes]: ...
def table_words(table: object, device: torch.device, /) -> tuple[int, int, int, int, int] | None: ...
def column_words(copies: tuple[object, ...], address: int, num_rows: int, /) -> tuple[int, ...] | None: ...
def are_copies(copies: tuple[object, ...], device: torch.device, num_rows: int, /) -> bool: ...
def is_index(tensor: object, device: torch.device, /) -> bool: ...
def translate_rows(mirror: bytearray, packed: bytes, table: bytes, /) -> None: ...
def buffer_key(buffers: object, /) -> bytes | None: ...
def address_of(packed: bytes, /) -> int: ...
def copy_to(address: int, packed: bytes, /) -> None: ...
