"""The plugin's features, one folder each."""
