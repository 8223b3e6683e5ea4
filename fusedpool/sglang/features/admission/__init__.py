"""Admission: starts a request if a forecast says that it fits. It reads only counts, so it serves on any allocator."""
