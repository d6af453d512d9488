"""Weights that are computed from other parameters before each forward pass."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


def lengths_along(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. None and -1 both mean the whole weight."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [each for each in range(weight.ndim) if each != dim % weight.ndim]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def output_dim(module: Module) -> int:
    """The dimension of a layer's weight that counts its outputs."""
    return 1 if getattr(module, "transposed", False) else 0


@dataclasses.dataclass
class Reparametrization:
    """A forward pre-hook that sets the attribute `name`."""

    name: str

    def compute(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, args: Any) -> None:
        setattr(module, self.name, self.compute(module))

    @classmethod
    def remove(cls, module: Module, name: str, suffixes: tuple[str, ...]) -> None:
        """Turn the computed weight back into a parameter."""
        for key, hook in module._forward_pre_hooks.items():
            if isinstance(hook, cls) and hook.name == name:
                setattr(module, name, Parameter(hook.compute(module)))
                for suffix in suffixes:
                    delattr(module, name + suffix)
                del module._forward_pre_hooks[key]
                return
        raise ValueError(f"'{name}' of {type(module).__name__} has no {cls.__name__}")


@dataclasses.dataclass
class WeightNorm(Reparametrization):
    dim: int | None

    def compute(self, module: Module) -> Tensor:
        length: Tensor = getattr(module, f"{self.name}_g")
        direction: Tensor = getattr(module, f"{self.name}_v")
        return direction * (length / lengths_along(direction, self.dim))


@dataclasses.dataclass
class SpectralNorm(Reparametrization):
    iterations: int
    eps: float
    dim: int

    def matrix(self, weight: Tensor) -> Tensor:
        return as_matrix(weight, self.dim)

    def unit(self, vector: Tensor) -> Tensor:
        return F.normalize(vector, dim=0, eps=self.eps)

    def __call__(self, module: Module, args: Any) -> None:
        weight, left, right = self._tensors(module)
        with no_grad():
            for _ in range(self.iterations if module.training else 0):
                right.copy_(self.unit(left @ self.matrix(weight)))
                left.copy_(self.unit(self.matrix(weight) @ right))
        super().__call__(module, args)

    def compute(self, module: Module) -> Tensor:
        weight, left, right = self._tensors(module)
        # Copies, since another forward pass may update the vectors before this one's backward.
        return weight / (left.clone() @ self.matrix(weight) @ right.clone())

    def _tensors(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + suffix) for suffix in ("_orig", "_u", "_v")]


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight's length, `name_g`, apart from its direction, `name_v`."""
    hook, weight = WeightNorm(name, dim), module.get_parameter(name)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(lengths_along(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a weight by its largest singular value, which power iteration tracks in training."""
    if n_power_iterations <= 0:
        raise ValueError(f"n_power_iterations must be positive, but got {n_power_iterations}")
    dim = output_dim(module) if dim is None else dim
    hook, weight = SpectralNorm(name, n_power_iterations, eps, dim), module.get_parameter(name)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, size in zip(("_u", "_v"), hook.matrix(weight).shape):
        module.register_buffer(name + suffix, hook.unit(weight.new_empty(size).normal_()))
    setattr(module, name, weight.data)  # Initialisers that write to `weight` still reach it.
    module.register_forward_pre_hook(hook)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    WeightNorm.remove(module, name, ("_g", "_v"))
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    SpectralNorm.remove(module, name, ("_orig", "_u", "_v"))
    return module
