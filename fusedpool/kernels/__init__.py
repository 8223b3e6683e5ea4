"""What runs on a device, and what it means. Start at `ops.py`."""
