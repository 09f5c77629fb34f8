"""The `context-filter` command."""
