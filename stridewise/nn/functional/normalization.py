"""Normalizing by statistics over features, channels or the batch."""

from __future__ import annotations

from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.layout import integers
from stridewise.eager.hints import Dims, Sequence, Tensor
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.neural.images import image_format
from stridewise.eager.ops.neural.normalization import RESCALE, VARIANCE_AROUND
from stridewise.eager.ops.neural.windows import WINDOW_SUM, Window
from stridewise.eager.ops.reduction.reductions import count_along
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating
from stridewise.nn.functional.arguments import per_channel, rounded

__all__ = [
    "batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm",
]  # fmt: skip

NO_BIAS = -0.0  # Adding it changes nothing, not even the sign of a zero.


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with `dims` kept."""
    if x.ndim - 2 in dims and x.ndim - 1 in dims and x.is_contiguous():
        # A few long sums are faster than many short ones.
        mean, variance = moments(x.flatten(-2), dims[:-1])
        return mean.unsqueeze(-1), variance.unsqueeze(-1)
    mean = x.mean(tuple(dims), keepdim=True)
    return mean, VARIANCE_AROUND(x, mean, dims=tuple(dims))


def _check_parameters(
    name: str, input: Tensor, shape: Sequence[int], **parameters: Tensor | None
) -> None:
    require_floating(name, input)
    for role, parameter in parameters.items():
        if parameter is None:
            continue
        if parameter.shape != tuple(shape):
            raise RuntimeError(
                f"{name}: expected {role} of shape {list(shape)}, but got {list(parameter.shape)}"
            )
        if parameter.dtype not in (input.dtype, dtypes.computed_in(input.dtype)):
            raise RuntimeError(
                f"{name}: mixed dtype: the input is {input.dtype.name}, but {role} is "
                f"{parameter.dtype.name}"
            )


def _trailing_dims(input: Tensor, shape: tuple[int, ...]) -> range:
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected an input whose shape ends with it, "
            f"but got one of size {list(input.shape)}"
        )
    return range(input.ndim - len(shape), input.ndim)


def layer_norm_with_statistics(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    shape = integers((normalized_shape,))
    dims = _trailing_dims(input, shape)
    _check_parameters("layer_norm", input, shape, weight=weight, bias=bias)
    x = upcast(input).contiguous()
    mean, variance = moments(x, dims)
    scale = (variance + eps).rsqrt()
    factors = (scale,) if weight is None else (scale, weight)
    result = RESCALE(x, mean, NO_BIAS if bias is None else bias, *factors)
    return result.to(input.dtype), mean, scale


@namespaced
def layer_norm(
    input: Tensor,
    normalized_shape: Dims,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance over the last dimensions, then an affine map."""
    return layer_norm_with_statistics(input, normalized_shape, weight, bias, eps)[0]


@namespaced
def rms_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Unit root mean square over the last dimensions, then a scale."""
    shape = integers((normalized_shape,))
    dims = tuple(_trailing_dims(input, shape))
    require_floating("rms_norm", input)
    if weight is not None and weight.shape != shape:
        raise RuntimeError(f"expected weight of shape {list(shape)}, but got {list(weight.shape)}")
    x = upcast(input).contiguous(image_format(input._spec))
    eps = dtypes.finfo(x.dtype).eps if eps is None else eps
    result = x * ((x * x).mean(dims, keepdim=True) + eps).rsqrt()
    return (result if weight is None else result * weight).to(input.dtype)


def _rescale_channels(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * per_channel(weight, x.ndim)
    return RESCALE(x, mean, NO_BIAS if bias is None else per_channel(bias, x.ndim), scale)


def _channels(name: str, input: Tensor) -> int:
    if input.ndim < 2:
        raise RuntimeError(f"{name} expects at least 2 dimensions, but got {list(input.shape)}")
    return input.shape[1]


@namespaced
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each sample's groups of channels."""
    channels = _channels("group_norm", input)
    if num_groups <= 0 or channels % num_groups:
        raise RuntimeError(f"group_norm: cannot divide {channels} channels in {num_groups} groups")
    _check_parameters("group_norm", input, [channels], weight=weight, bias=bias)
    x = upcast(input).contiguous(image_format(input._spec))
    groups = x.view(x.shape[0], num_groups, channels // num_groups, *x.shape[2:])
    ones = (1,) * (x.ndim - 2)
    mean, variance = (
        each.expand(groups.shape[:3] + ones).reshape(x.shape[:2] + ones)
        for each in moments(groups, range(2, groups.ndim))
    )
    return _rescale_channels(x, mean, variance, weight, bias, eps).to(input.dtype)


def _track(running: Tensor | None, statistic: Tensor, momentum: float) -> None:
    """Move a running statistic towards this batch's. It is no part of any gradient."""
    if running is not None:
        latest = statistic.flatten(1).mean(0) if len(statistic) > 1 else statistic.flatten()
        running.detach().copy_(latest * momentum + upcast(running.detach()) * (1 - momentum))


def _normalize_channels(
    name: str,
    input: Tensor,
    dims: Sequence[int] | None,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalize by the statistics over `dims`, or for None by the running ones."""
    (mean, variance), (weight, bias) = running, affine
    parameters = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    _check_parameters(name, input, [_channels(name, input)], **parameters)
    x = upcast(input).contiguous(image_format(input._spec))
    if dims is None:
        if mean is None or variance is None:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        # The mean is saved for the gradient, and training may well change it before then.
        mean = mean.clone() if is_grad_enabled() else mean
        mean, variance = (per_channel(upcast(each.detach()), x.ndim) for each in (mean, variance))
    elif not x.numel():
        mean = variance = x.new_ones(())
    else:
        count = count_along(x.shape, dims)
        if count == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        mean, variance = moments(x, dims)
        _track(running[0], mean.detach(), momentum)
        _track(running[1], variance.detach() * (count / (count - 1)), momentum)
    return _rescale_channels(x, mean, variance, weight, bias, eps).to(input.dtype)


@namespaced
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel: in training over the batch, which updates the running statistics."""
    if eps < 0 or (training and not eps):
        raise ValueError(f"batch_norm: eps must be positive, but got {eps}")
    if input.shape == (0,):
        return input.clone()
    dims = (0, *range(2, input.ndim)) if training else None
    running = running_mean, running_var
    return _normalize_channels("batch_norm", input, dims, running, (weight, bias), momentum, eps)


@namespaced
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample by itself."""
    dims = range(2, input.ndim) if use_input_stats else None
    input, running = input.contiguous(), (running_mean, running_var)
    affine = unshared(weight), bias
    return _normalize_channels("instance_norm", input, dims, running, affine, momentum, eps)


@namespaced
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by a power of the mean square over `size` neighbouring channels."""
    if input.ndim < 3:
        raise ValueError(f"local_response_norm expects 3 or more dimensions, not {input.ndim}")
    if size < 1:
        raise RuntimeError(f"local_response_norm needs a positive size, but got {size}")
    if not input.numel():
        return input
    x, channels = upcast(input), input.shape[1]
    sums = WINDOW_SUM(x * x, window=Window(1 - x.ndim, channels, channels, size, 1, size // 2))
    means = sums.div(size, rounding_mode=None if x.dtype.is_floating_point else "trunc")
    return rounded(x / (means * float(alpha) + k) ** beta, input.dtype)
