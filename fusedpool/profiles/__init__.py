"""Named ranges for profilers, and capturing and summarising their output. This imports nothing else of the project."""
