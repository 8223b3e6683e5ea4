"""Decides which features serve, hooks them into SGLang, and reports on them."""
