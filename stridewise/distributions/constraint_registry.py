"""For each constraint, a transform onto it from all real numbers.

`biject_to` gives one that is one-to-one, and has a Jacobian. `transform_to` may give a simpler one,
which suits an optimizer better.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.distributions import constraints, transforms
from stridewise.distributions.constraints import Constraint
from stridewise.distributions.transforms import AffineTransform, ComposeTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]

Factory = Callable[[Any], Transform]


class ConstraintRegistry:
    def __init__(self) -> None:
        self._registry: dict[type, Factory] = {}

    def register(
        self, constraint: Constraint | type[Constraint], factory: Factory | None = None
    ) -> Any:
        """Use `factory` for all constraints of this class. Without it, this is a decorator."""
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        cls = type(constraint) if isinstance(constraint, Constraint) else constraint
        if not (isinstance(cls, type) and issubclass(cls, Constraint)):
            raise TypeError(f"expected a Constraint or a class of them, not {constraint!r}")
        self._registry[cls] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        factory = self._registry.get(type(constraint))
        if factory is None:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__}")
        return factory(constraint)


def _onto_half_line(bound: Any, direction: int) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(bound, direction)])


def _onto_interval(interval: Any) -> Transform:
    low, high = interval.lower_bound, interval.upper_bound
    if isinstance(low, (int, float)) and isinstance(high, (int, float)) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])


def _registry_with(own: dict[Any, Factory]) -> ConstraintRegistry:
    onto = ConstraintRegistry()
    shared: dict[Any, Factory] = {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: lambda c: _onto_half_line(c.lower_bound, 1),
        constraints.greater_than_eq: lambda c: _onto_half_line(c.lower_bound, 1),
        constraints.less_than: lambda c: _onto_half_line(c.upper_bound, -1),
        constraints.interval: _onto_interval,
        constraints.half_open_interval: _onto_interval,
        constraints.corr_cholesky: lambda _: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda c: transforms.IndependentTransform(
            onto(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform([*map(onto, c.cseq)], c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform([*map(onto, c.cseq)], c.dim),
    }
    for constraint, factory in (shared | own).items():
        onto.register(constraint, factory)
    return onto


biject_to = _registry_with({constraints.simplex: lambda _: transforms.StickBreakingTransform()})
transform_to = _registry_with({
    constraints.simplex: lambda _: transforms.SoftmaxTransform(),
    constraints.lower_cholesky: lambda _: transforms.LowerCholeskyTransform(),
    constraints.positive_definite: lambda _: transforms.PositiveDefiniteTransform(),
    constraints.positive_semidefinite: lambda _: transforms.PositiveDefiniteTransform(),
})  # fmt: skip
