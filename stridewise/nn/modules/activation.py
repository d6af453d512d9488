"""Nonlinearities, among which PyTorch counts attention."""

from __future__ import annotations

from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.nn import functional as F, init
from stridewise.nn.modules.base.layer import Layer, new_parameter, settings
from stridewise.nn.modules.linear import NonDynamicallyQuantizableLinear

__all__ = [
    "ReLU", "ReLU6", "LeakyReLU", "RReLU", "Threshold", "Hardtanh", "ELU", "CELU", "SELU",
    "SiLU", "Mish", "Hardsigmoid", "Hardswish", "GELU", "GLU", "Sigmoid", "LogSigmoid", "Tanh",
    "Tanhshrink", "Softsign", "Softplus", "Hardshrink", "Softshrink", "Softmax", "Softmin",
    "LogSoftmax", "Softmax2d", "PReLU", "MultiheadAttention",
]  # fmt: skip


class _InPlace(Layer):
    """An activation that can overwrite its input."""

    _shown = ""

    def extra_repr(self) -> str:
        return (super().extra_repr() + self._show_changed(inplace=False)).removeprefix(", ")


@settings
class ReLU(_InPlace):
    """`max(x, 0)`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


@settings
class ReLU6(_InPlace):
    """`min(max(x, 0), 6)`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu6(input, self.inplace)


@settings
class LeakyReLU(_InPlace):
    """`x`, or `negative_slope * x` below zero."""

    negative_slope: float = 0.01
    inplace: bool = False
    _shown = "negative_slope={negative_slope}"

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


@settings
class RReLU(_InPlace):
    """A leaky ReLU whose slopes are random in training."""

    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False
    _shown = "lower={lower}, upper={upper}"

    def forward(self, input: Tensor) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


@settings
class Threshold(_InPlace):
    """`x` above the threshold, and `value` elsewhere."""

    threshold: float
    value: float
    inplace: bool = False
    _shown = "threshold={threshold}, value={value}"

    def forward(self, input: Tensor) -> Tensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


@settings
class Hardtanh(_InPlace):
    """`x`, clamped."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False
    _shown = "min_val={min_val}, max_val={max_val}"

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


@settings
class ELU(_InPlace):
    """`x`, or `alpha * (exp(x) - 1)` below zero."""

    alpha: float = 1.0
    inplace: bool = False
    _shown = "alpha={alpha}"

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


@settings
class CELU(_InPlace):
    """`x`, or `alpha * (exp(x / alpha) - 1)` below zero."""

    alpha: float = 1.0
    inplace: bool = False
    _shown = "alpha={alpha}"

    def forward(self, input: Tensor) -> Tensor:
        return F.celu(input, self.alpha, self.inplace)


@settings
class SELU(_InPlace):
    """An ELU scaled so that it preserves mean and variance."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.selu(input, self.inplace)


@settings
class SiLU(_InPlace):
    """`x * sigmoid(x)`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


@settings
class Mish(_InPlace):
    """`x * tanh(softplus(x))`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.mish(input, self.inplace)


@settings
class Hardsigmoid(_InPlace):
    """`relu6(x + 3) / 6`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardsigmoid(input, self.inplace)


@settings
class Hardswish(_InPlace):
    """`x * hardsigmoid(x)`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardswish(input, self.inplace)


@settings
class GELU(Layer):
    """`x` times the normal distribution function, exact or by its "tanh" approximation."""

    approximate: str = "none"
    _shown = "approximate={approximate!r}"

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate=self.approximate)


@settings
class GLU(Layer):
    """One half of the input, gated by the sigmoid of the other."""

    dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim)


class Sigmoid(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return input.sigmoid()


class LogSigmoid(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return F.logsigmoid(input)


class Tanh(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return input.tanh()


class Tanhshrink(Layer):
    """`x - tanh(x)`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.tanhshrink(input)


class Softsign(Layer):
    """`x / (1 + abs(x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softsign(input)


@settings
class Softplus(Layer):
    """`log(1 + exp(beta * x)) / beta`, taken as linear beyond the threshold."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@settings
class Hardshrink(Layer):
    """`x`, or zero within `lambd` of zero."""

    lambd: float = 0.5
    _shown = "{lambd}"

    def forward(self, input: Tensor) -> Tensor:
        return F.hardshrink(input, self.lambd)


@settings
class Softshrink(Layer):
    """`x`, moved towards zero by at most `lambd`."""

    lambd: float = 0.5
    _shown = "{lambd}"

    def forward(self, input: Tensor) -> Tensor:
        return F.softshrink(input, self.lambd)


@settings
class Softmax(Layer):
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


@settings
class Softmin(Layer):
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.softmin(input, self.dim)


@settings
class LogSoftmax(Layer):
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)


class Softmax2d(Layer):
    """A softmax over the channels of each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        return input.softmax(-3)


class PReLU(Layer):
    """A leaky ReLU that learns its slope, for all channels or for each."""

    _shown = "num_parameters={num_parameters}"

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class MultiheadAttention(Layer):
    """A boolean mask is True where attention is *forbidden*; any other is added to the scores."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"embed_dim={embed_dim} and num_heads={num_heads} must be positive")
        if embed_dim % num_heads:
            raise AssertionError(f"embed_dim={embed_dim} is not divisible by num_heads={num_heads}")
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = joint = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), joint),
            ("q_proj_weight", (embed_dim, embed_dim), not joint),
            ("k_proj_weight", (embed_dim, self.kdim), not joint),
            ("v_proj_weight", (embed_dim, self.vdim), not joint),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, new_parameter(shape, device, dtype, wanted))
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for weight in [self.in_proj_weight] if self._qkv_same_embed_dim else separate:
            init.xavier_uniform_(weight)
        if self.out_proj.bias is not None:
            init.zeros_(self.in_proj_bias)
            init.zeros_(self.out_proj.bias)
        if self.bias_k is not None:
            init.xavier_normal_(self.bias_k)
            init.xavier_normal_(self.bias_v)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the weights. `is_causal` promises that `attn_mask` is the causal mask."""
        return F.multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            self.training,
            key_padding_mask,
            need_weights,
            attn_mask,
            not self._qkv_same_embed_dim,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            _batch_first=self.batch_first,
        )
