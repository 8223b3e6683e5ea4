"""Measurements for those who work on the kernels. This folder is not installed: run `python -m benchmarks --help`."""
