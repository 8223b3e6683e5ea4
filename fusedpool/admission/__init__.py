"""Who may start. The plugin, `replay` and embedding servers share this one rule, which needs only counts."""
