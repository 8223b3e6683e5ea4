"""Launch settings, and the tuned tables that hold them. `autotune` is the search that writes those."""
