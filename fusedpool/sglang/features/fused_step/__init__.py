"""The fused_step feature."""
