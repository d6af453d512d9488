"""The Kullback-Leibler divergence of one distribution from another."""

# Importing the formulas registers them.
from stridewise.distributions.kl import across as across, within as within
from stridewise.distributions.kl.dispatch import kl_divergence, register_kl

__all__ = ["kl_divergence", "register_kl"]
