"""Scaling a loss up, so that small gradients survive in float16."""

from __future__ import annotations

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

from stridewise.amp.autocast_mode import is_present
from stridewise.eager import functions
from stridewise.eager.core import dtypes
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.optim.optimizer import Optimizer


@dataclasses.dataclass
class _Round:
    """What has happened to one optimizer since the last `update`."""

    overflowed: Tensor
    stepped: bool = False


class GradScaler:
    """Skips the steps whose gradients overflow, and keeps the scale just below that.

    When it is disabled, as it is for a device that is not there, it only passes calls on.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = enabled and is_present(str(device).partition(":")[0])
        if enabled and not self._enabled:
            warnings.warn(
                f"GradScaler is enabled, but {device} is not available. Disabling.", stacklevel=2
            )
        if self._enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError("growth_factor must be above 1, and backoff_factor below 1")
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval
        # Tensors, so that a new scale is no new constant in a compiled graph.
        self._scale = functions.full((), init_scale, dtype=dtypes.float32, device="cpu")
        self._good_steps = functions.zeros((), dtype=dtypes.int64, device="cpu")
        self._rounds: dict[Optimizer, _Round] = {}

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each of several, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * self._scale
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, (list, tuple)) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale now, to clip them for example; `step` then does not."""
        if not self._enabled:
            return
        if optimizer in self._rounds:
            raise RuntimeError("unscale_() or step() has already been called since update()")
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        gradients = [each.grad.detach() for each in parameters if each.grad is not None]
        if any(gradient.dtype is dtypes.float16 for gradient in gradients):
            raise ValueError("Attempting to unscale FP16 gradients: keep parameters in float32")
        finite, inverse = self._scale.new_ones((), dtype=dtypes.bool_), 1 / self._scale
        for gradient in gradients:
            values = gradient._values() if gradient.is_sparse else gradient
            finite = finite & values.isfinite().all()
            gradient.mul_(inverse)
        self._rounds[optimizer] = _Round(~finite.cpu())

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and step unless one of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise RuntimeError("a closure cannot be used while GradScaler is enabled")
        if optimizer not in self._rounds:
            self.unscale_(optimizer)
        current = self._rounds[optimizer]
        if current.stepped:
            raise RuntimeError("step() has already been called since the last update()")
        current.stepped = True
        return None if current.overflowed else optimizer.step(**kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Shrink the scale after an overflow, and grow it after enough steps without one."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale.copy_(functions.as_tensor(new_scale).detach().reshape(()))
        elif not self._rounds:
            raise AssertionError("update() needs a step() or an unscale_() before it")
        else:
            self._adapt(functions.stack([each.overflowed for each in self._rounds.values()]).any())
        self._rounds.clear()

    def _adapt(self, overflowed: Tensor) -> None:
        good_steps = (self._good_steps + 1).masked_fill(overflowed, 0)
        is_due, grown = good_steps == self._growth_interval, self._scale * self._growth_factor
        kept = functions.where(is_due & grown.isfinite(), grown, self._scale)
        self._scale.copy_(functions.where(overflowed, self._scale * self._backoff_factor, kept))
        self._good_steps.copy_(good_steps.masked_fill(is_due, 0))

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": int(self._good_steps),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state dict is empty: it comes from a disabled GradScaler")
        self._scale.fill_(state_dict["scale"])
        self._good_steps.fill_(state_dict["_growth_tracker"])
        self._growth_factor = state_dict["growth_factor"]
        self._backoff_factor = state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
