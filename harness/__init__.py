"""Real servers and scripted mock servers on loopback, for the tests and the benchmarks."""
