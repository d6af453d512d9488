"""Tensors, primitives and the dispatcher. Start with `primitive` and `declare`."""
