"""Prefill and decode workers: a pass's allocations share one launch and one read, and recovery minds the transfers."""
