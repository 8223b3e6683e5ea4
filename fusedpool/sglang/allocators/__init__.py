"""Adapters that put a pool behind one of SGLang's allocators."""

from typing import TYPE_CHECKING

from fusedpool.sglang.protocols import Allocator

if TYPE_CHECKING:
    from fusedpool.sglang.allocators.watch import Watch

NO_SLOT = object()  # what a request gets in place of the checkpoint that it donates, where slots are taken on demand


def watches_of(allocator: Allocator) -> "list[Watch]":
    """The KV pool's watch and the state pool's, or none where stock serves. Unified memory has one for both."""
    return list(dict.fromkeys(part.watch for part in (allocator, allocator.state_slots) if hasattr(part, "watch")))
