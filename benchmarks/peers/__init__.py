"""Other libraries' implementations. Benchmarks call them in a separate process."""
