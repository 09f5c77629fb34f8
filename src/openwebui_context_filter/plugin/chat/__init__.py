"""The chat as it came: messages, calls, turns, their size and their identity."""
