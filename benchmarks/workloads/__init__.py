"""What the benchmarks run, for each engine."""
