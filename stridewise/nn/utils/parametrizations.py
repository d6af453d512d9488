"""Ready-made constraints on a weight, built with `parametrize`."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from stridewise import linalg
from stridewise.eager import functions
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.module import Module
from stridewise.nn.utils.parametrize import register_parametrization
from stridewise.nn.utils.reparametrize import as_matrix, lengths_along, output_dim

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


def _tensor_of(module: Module, name: str) -> Tensor:
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer '{name}'")
    return tensor


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / lengths_along(weight_v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths_along(weight, self.dim), weight


def _rename_older_keys(name: str, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    older = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state_dict for key in older):
        for place, key in enumerate(older):
            state_dict[f"{prefix}parametrizations.{name}.original{place}"] = state_dict.pop(key)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight's length apart from its direction. It loads `nn.utils.weight_norm`'s keys."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(
        self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        super().__init__()
        if not -weight.ndim <= dim < weight.ndim:
            raise IndexError(f"dim {dim} is out of range for a weight of {weight.ndim} dimensions")
        if n_power_iterations <= 0:
            raise ValueError(f"n_power_iterations must be positive, but got {n_power_iterations}")
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim % weight.ndim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight, self.dim)
            for name, size in zip(("_u", "_v"), matrix.shape):
                self.register_buffer(name, self._unit(matrix.new_empty(size).normal_()))
            self._iterate(matrix, 15)  # So that even the first estimate is a fair one.

    def _unit(self, vector: Tensor) -> Tensor:
        return F.normalize(vector, dim=0, eps=self.eps)

    def _iterate(self, matrix: Tensor, count: int) -> None:
        with no_grad():
            for _ in range(count):
                self._u.copy_(self._unit(matrix @ self._v))
                self._v.copy_(self._unit(matrix.mH @ self._u))

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._unit(weight)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            self._iterate(matrix, self.n_power_iterations)
        # Copies, since another forward pass may update the vectors before this one's backward.
        return weight / (self._u.clone().conj() * (matrix @ self._v.clone())).sum()

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a weight by its largest singular value, which each read in training refines."""
    dim = output_dim(module) if dim is None else dim
    norm = _SpectralNorm(_tensor_of(module, name), n_power_iterations, dim, eps)
    return register_parametrization(module, name, norm)


def _identity(like: Tensor, rows: int, columns: int) -> Tensor:
    return functions.eye(rows, columns, dtype=like.dtype, device=like.device)


def _skew(tall: Tensor) -> Tensor:
    lower = F.pad(tall.tril(), (0, tall.shape[-2] - tall.shape[-1]))
    return lower - lower.mH


def _exponential(tall: Tensor) -> Tensor:
    return linalg.matrix_exp(_skew(tall))[..., : tall.shape[-1]]


def _cayley(tall: Tensor) -> Tensor:
    half, one = _skew(tall) / 2, _identity(tall, tall.shape[-2], tall.shape[-2])
    return linalg.solve(one - half, one + half)[..., : tall.shape[-1]]


def _householder(tall: Tensor) -> Tensor:
    """The product of a reflection for each column, times the signs on the diagonal.

    All the reflections together are `I - V inv(S) V^T`, for a triangle `S` of `V^T V`.
    """
    one = _identity(tall, *tall.shape[-2:])
    normals = tall.tril(-1) + one
    gram = normals.mT @ normals
    triangle = (gram.triu() + gram.triu(1)) / 2
    top = normals[..., : tall.shape[-1], :]
    product = one - normals @ linalg.solve_triangular(triangle, top.mT, upper=True)
    return product * tall.diagonal(0, -2, -1).int().unsqueeze(-2)


def _reflections_of(tall: Tensor) -> Tensor:
    """What `_householder` takes to give the orthogonal factor of this matrix."""
    work = tall.clone()
    for k in range(tall.shape[-1]):
        column = work[..., k:, k : k + 1].clone()
        head = column[..., :1, :]
        sign = -head.new_ones(()).copysign(head)
        gap = head - sign * column.norm(dim=-2, keepdim=True)
        normal = column / gap.where(gap != 0, 1)
        normal[..., :1, :] = 1
        rest = work[..., k:, k + 1 :]
        rest -= 2 * normal * (normal.mT @ rest) / (normal.mT @ normal)
        work[..., k:, k : k + 1] = functions.cat([sign, normal[..., 1:, :]], -2)
    return work


_MAPS = {"matrix_exp": _exponential, "cayley": _cayley, "householder": _householder}


class _Orthogonal(Module):
    """With a trivialization, the map only turns `base`, so it starts where it is best behaved."""

    base: Tensor | None

    def __init__(self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool) -> None:
        super().__init__()
        if weight.is_complex() and orthogonal_map == "householder":
            raise ValueError("the householder map does not take complex weights")
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        self.is_wide = weight.shape[-2] < weight.shape[-1]
        if use_trivialization:
            self.register_buffer("base", None)

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.is_wide else matrix

    def forward(self, X: Tensor) -> Tensor:
        result, base = _MAPS[self.orthogonal_map](self._turned(X)), self._buffers.get("base")
        return self._turned(result if base is None else base @ result)

    @no_grad()
    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"expected shape {list(self.shape)}, but got {list(Q.shape)}")
        tall = self._turned(Q)
        if "base" in self._buffers:
            self.base = _completed(tall)
            origin = functions.zeros_like(Q)
            origin.diagonal(0, -2, -1).fill_(-1)
            return origin
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"assigning through the {self.orthogonal_map} map needs use_trivialization=True"
            )
        return self._turned(_reflections_of(tall))


def _completed(tall: Tensor) -> Tensor:
    """A square orthogonal matrix whose first columns are these, made orthonormal."""
    *batch, rows, columns = tall.shape
    filling = tall.new_empty((*batch, rows, rows - columns)).normal_()
    q, r = linalg.qr(functions.cat([tall, filling], -1))
    signs = r.diagonal(0, -2, -1).sgn()
    completed: Tensor = q * signs.where(signs != 0, 1).unsqueeze(-2)
    return completed


def orthogonal(
    module: M,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> M:
    """Keep the columns of a weight orthonormal, or its rows if it is wide.

    orthogonal_map: "matrix_exp", the default for square or complex weights; "cayley"; or
    "householder", the default for others.
    """
    weight = _tensor_of(module, name)
    if weight.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, but got {weight.ndim} dimensions")
    if orthogonal_map is None:
        is_square = weight.shape[-2] == weight.shape[-1]
        orthogonal_map = "matrix_exp" if is_square or weight.is_complex() else "householder"
    if orthogonal_map not in _MAPS:
        raise ValueError(f"orthogonal_map must be one of {list(_MAPS)}, not {orthogonal_map!r}")
    constraint = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, constraint, unsafe=True)
