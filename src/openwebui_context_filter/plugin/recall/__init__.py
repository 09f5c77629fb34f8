"""Search over what a request no longer shows."""
