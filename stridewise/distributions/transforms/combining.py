"""Transforms that are made of others."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from stridewise.distributions import constraints
from stridewise.distributions.constraints import Constraint, dependent_property
from stridewise.distributions.transforms.base import Transform
from stridewise.distributions.utils import Shape, _sum_rightmost
from stridewise.eager import functions
from stridewise.eager.hints import Tensor


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


def added_dims(transform: Transform) -> int:
    return transform.codomain.event_dim - transform.domain.event_dim


def _cached(transforms: Iterable[Transform], cache_size: int) -> list[Transform]:
    transforms = list(transforms)
    if not all(isinstance(each, Transform) for each in transforms):
        raise AssertionError(f"expected only Transforms, but got {transforms}")
    return [each.with_cache(cache_size) for each in transforms] if cache_size else transforms


class ComposeTransform(Transform):
    """One transform after another."""

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = _cached(parts, cache_size)

    def _input_dims(self) -> int:
        """The least rank of an event that gives every part all the dimensions that it needs."""
        needed = 0
        for part in reversed(self.parts):
            needed = max(needed - added_dims(part), part.domain.event_dim)
        return needed

    @dependent_property(is_discrete=False)
    def domain(self) -> Any:
        if not self.parts:
            return constraints.real
        return with_event_dim(self.parts[0].domain, self._input_dims())

    @dependent_property(is_discrete=False)
    def codomain(self) -> Any:
        if not self.parts:
            return constraints.real
        added = sum([added_dims(part) for part in self.parts])
        return with_event_dim(self.parts[-1].codomain, self._input_dims() + added)

    bijective: Any = property(lambda self: all(part.bijective for part in self.parts))
    sign: Any = property(lambda self: math.prod(part.sign for part in self.parts))

    def _new_inverse(self) -> Transform:
        inverse = ComposeTransform([part.inv for part in reversed(self.parts)])
        inverse._inv = weakref.ref(self)
        return inverse

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposeTransform) and self.parts == other.parts

    def __call__(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, event_dim = [], self._input_dims()
        for count, part in enumerate(self.parts, 1):
            image = y if count == len(self.parts) else part(x)
            term = part.log_abs_det_jacobian(x, image)
            terms.append(_sum_rightmost(term, event_dim - part.domain.event_dim))
            x, event_dim = image, event_dim + added_dims(part)
        return sum(terms[1:], terms[0]) if terms else functions.zeros_like(x)

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape

    def __repr__(self) -> str:
        lines = ",\n    ".join(map(repr, self.parts))
        return f"{type(self).__name__}(\n    {lines}\n)"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """Another transform, whose last batch dimensions count as part of the event."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    @dependent_property(is_discrete=False)
    def domain(self) -> Any:
        return constraints.independent(self.base_transform.domain, self.reinterpreted_batch_ndims)

    @dependent_property(is_discrete=False)
    def codomain(self) -> Any:
        return constraints.independent(self.base_transform.codomain, self.reinterpreted_batch_ndims)

    bijective: Any = property(lambda self: self.base_transform.bijective)
    sign: Any = property(lambda self: self.base_transform.sign)

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return IndependentTransform(self.base_transform, self.reinterpreted_batch_ndims, cache_size)

    @staticmethod
    def _whole(value: Tensor, constraint: Constraint) -> Tensor:
        if value.ndim < constraint.event_dim:
            raise ValueError(f"expected {constraint.event_dim} dimensions, not {value.ndim}")
        return value

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(self._whole(x, self.domain))

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(self._whole(y, self.codomain))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms = self.base_transform.log_abs_det_jacobian(x, y)
        return _sum_rightmost(terms, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base_transform.inverse_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_transform!r}, {self.reinterpreted_batch_ndims})"


class _Joined(Transform):
    """Gives each part of a tensor, along `dim`, a transform of its own."""

    transforms: list[Transform]
    dim: int

    bijective: Any = property(lambda self: all(each.bijective for each in self.transforms))

    def _parts(self, whole: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _join(self, parts: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def _require_size(self, whole: Tensor, size: int) -> None:
        if not -whole.ndim <= self.dim < whole.ndim or whole.shape[self.dim] != size:
            raise AssertionError(f"expected size {size} in dimension {self.dim} of {whole.shape}")

    def _call(self, x: Tensor) -> Tensor:
        return self._join([each(part) for each, part in zip(self.transforms, self._parts(x))])

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([each.inv(part) for each, part in zip(self.transforms, self._parts(y))])

    def _log_determinants(self, x: Tensor, y: Tensor) -> list[Tensor]:
        triples = zip(self.transforms, self._parts(x), self._parts(y))
        return [each.log_abs_det_jacobian(before, after) for each, before, after in triples]


class CatTransform(_Joined):
    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = _cached(tseq, cache_size), dim
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.transforms):
            raise AssertionError(f"{len(self.lengths)} lengths for {len(tseq)} transforms")

    length: Any = property(lambda self: sum(self.lengths))
    event_dim: Any = property(lambda self: max(each.event_dim for each in self.transforms))

    @dependent_property
    def domain(self) -> Any:
        return constraints.cat([each.domain for each in self.transforms], self.dim, self.lengths)

    @dependent_property
    def codomain(self) -> Any:
        return constraints.cat([each.codomain for each in self.transforms], self.dim, self.lengths)

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return CatTransform(self.transforms, self.dim, self.lengths, cache_size)

    def _parts(self, whole: Tensor) -> Sequence[Tensor]:
        self._require_size(whole, self.length)
        return whole.split(self.lengths, self.dim)

    def _join(self, parts: list[Tensor]) -> Tensor:
        return functions.cat(parts, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.transforms, self._log_determinants(x, y))
        terms = [_sum_rightmost(term, self.event_dim - each.event_dim) for each, term in pairs]
        dim = self.dim % x.ndim - x.ndim + self.event_dim  # Negative if it is the batch's.
        return functions.cat(terms, dim) if dim < 0 else sum(terms[1:], terms[0])


class StackTransform(_Joined):
    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = _cached(tseq, cache_size), dim

    @dependent_property
    def domain(self) -> Any:
        return constraints.stack([each.domain for each in self.transforms], self.dim)

    @dependent_property
    def codomain(self) -> Any:
        return constraints.stack([each.codomain for each in self.transforms], self.dim)

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return StackTransform(self.transforms, self.dim, cache_size)

    def _parts(self, whole: Tensor) -> Sequence[Tensor]:
        self._require_size(whole, len(self.transforms))
        return whole.unbind(self.dim)

    def _join(self, parts: list[Tensor]) -> Tensor:
        return functions.stack(parts, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._log_determinants(x, y))
