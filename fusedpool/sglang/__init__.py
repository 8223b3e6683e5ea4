"""The SGLang plugin. All of it is private, and `status`, `fingerprint` and `plugin` need no SGLang."""
