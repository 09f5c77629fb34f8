"""What one reply runs with: the valves, its model and the window."""
