"""The functions that the top-level namespace has too. Some have other parameters there."""

from __future__ import annotations

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Dims, Tensor
from stridewise.nn import functional
from stridewise.nn.functional import (
    adaptive_avg_pool1d,
    avg_pool1d,
    bilinear,
    celu,
    celu_,
    channel_shuffle,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cosine_similarity,
    hardshrink,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    pairwise_distance,
    pdist,
    pixel_shuffle,
    pixel_unshuffle,
    prelu,
    relu_,
    rms_norm,
    rrelu,
    rrelu_,
    selu,
    selu_,
    threshold,
    threshold_,
)
from stridewise.nn.functional.normalization import layer_norm_with_statistics

__all__ = [
    "adaptive_avg_pool1d", "avg_pool1d", "batch_norm", "bilinear", "celu", "celu_",
    "channel_shuffle", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "cosine_similarity", "dropout", "group_norm", "hardshrink", "instance_norm",
    "layer_norm", "max_pool1d", "max_pool2d", "max_pool3d", "native_layer_norm",
    "pairwise_distance", "pdist", "pixel_shuffle", "pixel_unshuffle", "prelu", "relu_", "rms_norm",
    "rrelu", "rrelu_", "selu", "selu_", "threshold", "threshold_",
]  # fmt: skip


@namespaced
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """See `nn.functional.dropout`."""
    return functional.dropout(input, p, train)


@namespaced
def layer_norm(
    input: Tensor,
    normalized_shape: Dims,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """See `nn.functional.layer_norm`."""
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


@namespaced
def native_layer_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, with the mean and the reciprocal standard deviation, which have no gradient."""
    result, mean, scale = layer_norm_with_statistics(input, normalized_shape, weight, bias, eps)
    mean = mean if input.numel() else mean.new_zeros(mean.shape)
    return result, mean.detach().to(input.dtype), scale.detach().to(input.dtype)


@namespaced
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """See `nn.functional.group_norm`."""
    return functional.group_norm(input, num_groups, weight, bias, eps)


@namespaced
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """See `nn.functional.batch_norm`."""
    running = running_mean, running_var
    return functional.batch_norm(input, *running, weight, bias, training, momentum, eps)


@namespaced
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """See `nn.functional.instance_norm`."""
    running = running_mean, running_var
    return functional.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)
