"""Folding a batch norm into the layer before it, for evaluation."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.batchnorm import _BatchNorm
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

__all__ = [
    "fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights",
]  # fmt: skip

M = TypeVar("M", bound=Module)


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a convolution that does the batch norm's work too."""
    scale = (bn_rv + bn_eps).rsqrt()
    scale = scale if bn_w is None else scale * bn_w
    weight = conv_w * scale.view(-1, *[1] * (conv_w.ndim - (2 if transpose else 1)))
    bias = (-bn_rm if conv_b is None else conv_b - bn_rm) * scale
    bias = bias if bn_b is None else bias + bn_b
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.to(conv_w.dtype), False)
        if conv_b is None
        else Parameter(bias.to(conv_b.dtype), conv_b.requires_grad),
    )


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a linear layer that does the batch norm's work too."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: M, bn: _BatchNorm, transpose: bool = False) -> M:
    """A copy of `conv` that gives `bn(conv(x))`. Both must be in evaluation mode."""
    if conv.training or bn.training:
        raise AssertionError("a batch norm can be fused only in evaluation mode; call .eval()")
    if bn.running_mean is None or bn.running_var is None:
        raise AssertionError("a batch norm can be fused only if it keeps running statistics")
    fused: Any = copy.deepcopy(conv)
    norm = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    fused.weight, fused.bias = fuse_conv_bn_weights(fused.weight, fused.bias, *norm, transpose)
    result: M = fused
    return result


def fuse_linear_bn_eval(linear: M, bn: _BatchNorm) -> M:
    """A copy of `linear` that gives `bn(linear(x))`. Both must be in evaluation mode."""
    if bn.num_features not in (1, linear.out_features):
        raise AssertionError(
            f"a batch norm of {bn.num_features} features cannot be fused into a layer with "
            f"{linear.out_features} outputs"
        )
    return fuse_conv_bn_eval(linear, bn)
