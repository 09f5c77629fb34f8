"""Real hosts and a scripted gateway, all on loopback, for the tests and the benchmarks."""
