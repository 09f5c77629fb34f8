"""One reply: its settings, its rounds, and what the user is told."""
