"""The sparse suite: `python -m benchmarks.sparse`."""
