"""Automatic mixed precision."""

from stridewise.amp.autocast_mode import autocast, custom_bwd, custom_fwd, is_autocast_available
from stridewise.amp.grad_scaler import GradScaler

__all__ = ["autocast", "custom_fwd", "custom_bwd", "is_autocast_available", "GradScaler"]
