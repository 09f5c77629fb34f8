"""What stays of a request that would not fit the window."""
