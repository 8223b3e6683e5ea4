"""The pools: they take the place of SGLang's allocators, stage its frees for one launch, and recover from faults."""
