"""The unified feature."""
