"""Measuring what compiling gains: `stridewise.benchmark`, and the built-in workloads."""
