"""Operators that users define, and the kernels that they give for them."""
