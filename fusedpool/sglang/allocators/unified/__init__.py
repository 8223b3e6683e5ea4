"""SGLang's unified memory. SGLang plans where every page lies, and fusedpool's kernels carry that out for a batch."""
