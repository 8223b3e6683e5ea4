"""The SGLang plugin. All of it is private, and only `status` and `plugin` can be imported without SGLang."""
