"""Comparisons with PyTorch, JAX and the inference engines.

`python -m benchmarks` runs the kernel and model suites. `kernels`, `models`, `training`, `matmul`,
`inference`, `quantized`, `language`, `sparse`, `wide`, `scaling`, `torch_backend`, `capture` and
`eager` also run alone, with `python -m`.
"""
