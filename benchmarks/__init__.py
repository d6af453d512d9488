"""Comparisons with PyTorch and JAX. Run `kernels`, `training` or `eager` with `python -m`."""
