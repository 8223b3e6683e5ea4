"""Reads request logs: one file for each format."""
