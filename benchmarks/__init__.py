"""Comparisons with PyTorch and JAX.

`python -m benchmarks` runs the kernel and model suites. `kernels`, `models`, `training`, `matmul`,
`scaling`, `torch_backend`, `capture` and `eager` also run alone, with `python -m`.
"""
