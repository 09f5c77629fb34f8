"""Pure steps. Each takes a View and gives a View."""
