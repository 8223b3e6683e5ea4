"""One reader for each profiler's files. `files.py` chooses among them."""
