"""The disaggregation feature."""
