"""Comparisons with PyTorch and JAX.

`python -m benchmarks` runs the kernel and model suites. `kernels`, `models`, `training`, `matmul`,
`scaling`, `capture` and `eager` also run alone, with `python -m`.
"""
