"""Programs import these from here. In `nn.utils`, the function hides this module."""

from stridewise.nn.utils.reparametrize import WeightNorm, remove_weight_norm, weight_norm

__all__ = ["WeightNorm", "remove_weight_norm", "weight_norm"]
