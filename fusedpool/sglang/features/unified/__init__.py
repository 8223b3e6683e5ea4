"""Unified memory: puts the band kernels behind SGLang's chain allocator, where all kinds of page share one buffer."""
