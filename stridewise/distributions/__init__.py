"""Probability distributions, with gradients."""

__all__: list[str] = []
