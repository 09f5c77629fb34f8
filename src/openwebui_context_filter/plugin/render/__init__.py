"""A selection as messages."""
