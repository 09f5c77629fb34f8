"""What pays for being carried, whatever the window."""
