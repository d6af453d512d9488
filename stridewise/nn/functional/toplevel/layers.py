"""Convolutions, pooling, normalization and activations."""

from __future__ import annotations

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Any, Dims, Sequence, Tensor
from stridewise.eager.ops.shared.promotion import upcast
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
    conv_tbc,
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
from stridewise.nn.functional.normalization import layer_norm_with_statistics, moments
from stridewise.nn.functional.toplevel.numbering import INTERPOLATIONS, PADDINGS, named

__all__ = [
    "adaptive_avg_pool1d", "adaptive_max_pool1d", "affine_grid_generator", "avg_pool1d",
    "batch_norm", "bilinear", "celu", "celu_", "channel_shuffle", "conv1d", "conv2d", "conv3d",
    "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution",
    "cosine_similarity", "embedding_renorm_", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d",
    "group_norm", "hardshrink", "instance_norm", "layer_norm", "max_pool1d",
    "max_pool1d_with_indices", "max_pool2d", "max_pool3d", "native_batch_norm",
    "native_channel_shuffle", "native_group_norm", "native_layer_norm", "pairwise_distance",
    "pdist", "pixel_shuffle", "pixel_unshuffle", "prelu", "relu_", "rms_norm", "rrelu", "rrelu_",
    "selu", "selu_", "threshold", "threshold_",
]  # fmt: skip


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


def _statistics(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    mean, variance = moments(upcast(x), dims)
    return mean.to(x.dtype), (variance + eps).rsqrt().to(x.dtype)


@namespaced
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, with the statistics as in `native_layer_norm`. They are empty in evaluation."""
    running = running_mean, running_var
    result = functional.batch_norm(input, *running, weight, bias, training, momentum, eps)
    if not training:
        return result, input.new_empty(0), input.new_empty(0)
    mean, scale = _statistics(input.detach(), (0, *range(2, input.ndim)), eps)
    return result, mean.flatten(), scale.flatten()


@namespaced
def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm`, with each group's mean and reciprocal standard deviation."""
    result = functional.group_norm(input, group, weight, bias, eps)
    mean, scale = _statistics(input.reshape(N, group, C // group * HxW), (2,), eps)
    return result, mean.squeeze(2), scale.squeeze(2)


@namespaced
def adaptive_max_pool1d(input: Tensor, output_size: Dims) -> Any:
    """The maxima and their positions."""
    return functional.adaptive_max_pool1d(input, output_size, True)


@namespaced
def max_pool1d_with_indices(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims = (),
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
) -> Any:
    """The maxima and their positions."""
    return max_pool1d(input, kernel_size, stride or None, padding, dilation, ceil_mode, True)


@namespaced
def embedding_renorm_(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Shorten those of the named rows that are longer than `max_norm`."""
    functional.embedding(indices, input.detach(), None, max_norm, norm_type)
    return input


@namespaced
def affine_grid_generator(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """See `nn.functional.affine_grid`."""
    return functional.affine_grid(theta, size, align_corners)


# The rest are no operators themselves, so that autocast sees the ones that they call.


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Any convolution. The weight's shape says in how many dimensions."""
    if not 3 <= weight.ndim <= 5:
        raise RuntimeError(f"convolution needs a weight of 3 to 5 dimensions, not {weight.ndim}")
    if not transposed:
        forward = (conv1d, conv2d, conv3d)[weight.ndim - 3]
        return forward(input, weight, bias, stride, padding, dilation, groups)
    adjoint = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[weight.ndim - 3]
    return adjoint(input, weight, bias, stride, padding, output_padding, groups, dilation)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """See `nn.functional.grid_sample`."""
    modes = named(INTERPOLATIONS, interpolation_mode), named(PADDINGS, padding_mode)
    return functional.grid_sample(input, grid, *modes, align_corners)


grid_sampler_2d = grid_sampler_3d = grid_sampler
native_channel_shuffle = channel_shuffle
