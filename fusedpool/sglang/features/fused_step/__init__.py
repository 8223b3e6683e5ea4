"""The fused step: one launch for a decode step's frees, slots and table write, and one for a prefill's."""
