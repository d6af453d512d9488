"""Quantized tensors for tests, under either library."""


def examples(lib):
    """Values, and the same quantized per tensor, per channel, and with float zero points."""
    x, scales = lib.arange(6.0).view(2, 3) - 2, lib.tensor([0.1, 0.2])
    return (
        x,
        lib.quantize_per_tensor(x, 0.1, 3, lib.qint8),
        lib.quantize_per_channel(x, scales, lib.tensor([1, 2]), 0, lib.quint8),
        lib.quantize_per_channel(x, scales, lib.tensor([1.5, 2]), 0, lib.quint8),
    )


def parts(value):
    """The value, with each quantized tensor as all that can be seen of it."""
    if isinstance(value, (list, tuple)):
        return [parts(each) for each in value]
    if not getattr(value, "is_quantized", False):
        return value
    if str(value.qscheme()) == "torch.per_tensor_affine":
        grid = [value.q_scale(), value.q_zero_point()]
    else:
        grid = [value.q_per_channel_scales(), value.q_per_channel_zero_points()]
        grid += [value.q_per_channel_axis()]
    return [str(value.dtype), str(value.qscheme()), *grid, value.int_repr(), value.dequantize()]
