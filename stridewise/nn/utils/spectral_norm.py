"""Programs import these from here. In `nn.utils`, the function hides this module."""

from stridewise.nn.utils.reparametrize import SpectralNorm, remove_spectral_norm, spectral_norm

__all__ = ["SpectralNorm", "remove_spectral_norm", "spectral_norm"]
