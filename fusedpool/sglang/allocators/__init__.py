"""Adapters that put a pool behind one of SGLang's allocators."""

NO_SLOT = object()  # what a request gets in place of the checkpoint that it donates, where slots are taken on demand
