"""Comparing gradients with finite differences. A complex number counts as two real ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.autograd import forward_ad
from stridewise.eager.autograd.engine import grad
from stridewise.eager.autograd.function import Function
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.functions import rand, view_as_complex, view_as_real, zeros_like
from stridewise.eager.runtime.memory import Array

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


class GradcheckError(RuntimeError):
    """A gradient is wrong."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Whether `func` has the right gradient for each input that requires one.

    The inputs are perturbed in place, so `func` may also reach them in another way. The whole
    Jacobian is compared even in `fast_mode`, and gradients always have their inputs' dtypes.
    """
    if check_batched_grad or check_batched_forward_grad:
        raise NotImplementedError("gradcheck does not check batched gradients")
    if not (check_forward_ad or check_backward_ad):
        raise ValueError("gradcheck needs check_forward_ad or check_backward_ad")
    arguments = _as_tuple(inputs)
    variables = _variables(arguments)

    def evaluate() -> list[Tensor]:
        return [_real(y) for y in _as_tuple(func(*arguments)) if _is_inexact(y)]

    try:
        outputs = evaluate()
        numerical = [_finite_differences(evaluate, outputs, x, eps) for x in variables]
        checks_all = not any(output.requires_grad for output in outputs)
        if check_forward_ad:
            pushed = [_pushed_forward(func, arguments, outputs, x) for x in variables]
            for position, (computed, estimated) in enumerate(zip(zip(*pushed), zip(*numerical))):
                _compare(position, computed, estimated, atol, rtol, " in forward mode")
        for position, output in enumerate(outputs if check_backward_ad else ()):
            if output.requires_grad or checks_all:
                analytical = _reproducible_jacobians(output, variables, nondet_tol)
                _compare(position, analytical, [each[position] for each in numerical], atol, rtol)
            if output.requires_grad:
                _check_linearity(output, variables, check_undefined_grad)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    **options: Any,
) -> bool:
    """`gradcheck`, with its options, of the function's backward pass."""
    arguments = _as_tuple(inputs)

    def evaluate(*args: Any) -> list[Tensor]:
        return [y for y in _as_tuple(func(*args)) if _requires_grad(y)]

    def gradients(*args: Any) -> tuple[Tensor, ...]:
        own, vectors = args[: len(arguments)], args[len(arguments) :]
        variables = filter(_requires_grad, own)
        found = grad(evaluate(*own), variables, vectors, create_graph=True, allow_unused=True)
        return tuple([each for each in found if each is not None])

    if grad_outputs is None:
        grad_outputs = [_random_like(y, gen_non_contig_grad_outputs) for y in evaluate(*arguments)]
    everything = arguments + _as_tuple(grad_outputs)
    return gradcheck(gradients, everything, check_forward_ad=check_fwd_over_rev, **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, (tuple, list)) else (values,)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.kind >= Kind.FLOAT


def _real(tensor: Tensor) -> Tensor:
    return view_as_real(tensor) if tensor.dtype.is_complex else tensor


def _flat(tensor: Tensor) -> Array:
    return _real(tensor.detach()).to(dtypes.float64).numpy(force=True).flatten()


def _random_like(tensor: Tensor, has_gaps: bool) -> Tensor:
    pairs = rand((*tensor.shape, 2, 2), dtype=tensor.dtype.to_real()) * 2 - 1
    values = (view_as_complex(pairs) if tensor.dtype.is_complex else pairs[..., 0])[..., 0]
    return (values if has_gaps else values.contiguous()).detach().requires_grad_()


def _variables(arguments: Sequence[Any]) -> list[Tensor]:
    variables = list(filter(_requires_grad, arguments))
    if not variables:
        raise ValueError("gradcheck expects at least one input tensor to require gradient")
    for variable in variables:
        if layout.may_overlap_itself(variable.shape, variable.stride()):
            raise RuntimeError("gradcheck cannot perturb an input whose elements share memory")
        if variable.dtype.to_real() is not dtypes.float64:
            message = f"gradcheck will likely fail on {variable.dtype.name}: use double precision"
            warnings.warn(message, stacklevel=3)
    return variables


def _finite_differences(
    evaluate: Callable[[], list[Tensor]], outputs: list[Tensor], variable: Tensor, eps: float
) -> list[Array]:
    """For each output, a matrix with a row for each of its elements."""
    values = _real(variable.data)
    jacobians = [np.zeros((output.numel(), values.numel())) for output in outputs]

    def shifted(element: Tensor, shift: float) -> list[Array]:
        original = element.clone()
        element.add_(shift)
        try:
            return [_flat(output) for output in evaluate()]
        finally:
            element.copy_(original)

    for column, index in enumerate(np.ndindex(values.shape)):
        sides = shifted(values[index], eps), shifted(values[index], -eps)
        for jacobian, above, below in zip(jacobians, *sides):
            with np.errstate(all="ignore"):
                jacobian[:, column] = (above - below) / (2 * eps)
    return jacobians


def _pushed_forward(
    func: Callable[..., Any], arguments: Sequence[Any], outputs: list[Tensor], variable: Tensor
) -> list[Array]:
    """As `_finite_differences`, by forward mode."""
    shape = _real(variable.detach()).shape
    jacobians = [np.zeros((output.numel(), shape.numel())) for output in outputs]
    for column, index in enumerate(np.ndindex(shape)):
        direction = variable.new_zeros(variable.shape)
        _real(direction)[index] = 1
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(variable, direction)
            results = _as_tuple(func(*[dual if x is variable else x for x in arguments]))
            tangents = [forward_ad.unpack_dual(y).tangent for y in results if _is_inexact(y)]
        for jacobian, tangent in zip(jacobians, tangents):
            jacobian[:, column] = 0 if tangent is None else _flat(tangent)
    return jacobians


def _jacobians(output: Tensor, variables: list[Tensor]) -> list[Array]:
    jacobians = [np.zeros((output.numel(), _real(x.detach()).numel())) for x in variables]
    for row, index in enumerate(np.ndindex(output.shape) if output.requires_grad else ()):
        seed = zeros_like(output)
        seed[index] = 1
        found = grad(output, variables, seed, retain_graph=True, allow_unused=True)
        for jacobian, gradient in zip(jacobians, found):
            jacobian[row] = 0 if gradient is None else _flat(gradient)
    return jacobians


def _reproducible_jacobians(
    output: Tensor, variables: list[Tensor], tolerance: float
) -> list[Array]:
    jacobians = _jacobians(output, variables)
    for first, second in zip(jacobians, _jacobians(output, variables)):
        if not np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True):
            raise GradcheckError(
                "Backward is not reentrant: run twice, it gives gradients that differ by more "
                f"than nondet_tol={tolerance}"
            )
    return jacobians


def _compare(
    output: int,
    analytical: Sequence[Array],
    numerical: Sequence[Array],
    atol: float,
    rtol: float,
    how: str = "",
) -> None:
    for variable, (computed, estimated) in enumerate(zip(analytical, numerical)):
        if not np.allclose(computed, estimated, rtol=rtol, atol=atol):
            raise GradcheckError(
                f"Jacobian mismatch{how} for output {output} with respect to input {variable},\n"
                f"numerical:\n{estimated}\nanalytical:\n{computed}"
            )


class _WithoutGradient(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros((), layout=layout.Layout.strided)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> None:
        return None


def _check_linearity(output: Tensor, variables: list[Tensor], also_for_none: bool) -> None:
    """A gradient of zero, or none at all, must give none to the inputs."""
    found = grad(output, variables, zeros_like(output), retain_graph=True, allow_unused=True)
    if also_for_none:
        try:
            cut_off = _WithoutGradient.apply(output)
            found += grad(cut_off, variables, retain_graph=True, allow_unused=True)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise GradcheckError("backward fails when an output's gradient is None") from error
    if any(gradient is not None and _flat(gradient).any() for gradient in found):
        raise GradcheckError("backward is not multiplied by grad_output")
