"""The admission feature."""
