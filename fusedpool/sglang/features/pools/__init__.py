"""The pools feature."""
