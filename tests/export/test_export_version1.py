"""A file that the first version of the format wrote, with every operation that it has.

The file must never be written again: every later release has to run it as it is. The model is
here only to say what the results should be.
"""

from pathlib import Path

import pytest

import stridewise as torch
from stridewise import nn
from stridewise.nn import functional as F
from stridewise.testing import assert_close

FILE = Path(__file__).with_name("version1.program")
OF_ONE = """neg abs floor ceil trunc round signbit sqrt exp exp2 expm1 log log2 log10 log1p erf erfc
    lgamma sin cos tan asin acos atan sinh cosh tanh asinh atanh"""
OF_TWO = """add sub mul div pow maximum minimum eq ne lt le gt ge floor_divide remainder fmod atan2
    hypot copysign nextafter"""
OF_BITS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.down = nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2)
        self.up = nn.ConvTranspose1d(6, 2, 2, dilation=2)
        self.mix = nn.Parameter(torch.randn(4, 4).half().t())
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, tokens, options):
        x = self.table(tokens) @ self.mix.float()
        self.seen.index_add_(0, tokens, torch.ones(tokens.shape))
        mask = tokens[:, None] >= tokens
        attended = F.scaled_dot_product_attention(x, x.flip(0), x * 2, mask, is_causal=True)
        image = attended.t().unsqueeze(0)
        with torch.enable_grad():
            filters = torch.ones(1, 4, 2, requires_grad=True)
            (gradient,) = torch.autograd.grad(F.conv1d(image, filters).sum(), filters)
        a, b = (tokens + 1) / 7, torch.arange(tokens.shape[0]) % 3 + options["shift"]
        values = [getattr(a, name)() for name in OF_ONE.split()] + [b.acosh(), ~tokens]
        values += [getattr(a, name)(b) for name in OF_TWO.split()]
        values += [getattr(tokens, name)(b.long()) for name in OF_BITS.split()]
        values += [a.div(-b, rounding_mode="trunc"), torch.where(a > 0.5, a, float("-inf"))]
        totals = torch.stack([b.prod(), b.amin(), b.amax(), b.mean()])
        return {
            "layers": (self.up(self.down(image)), gradient),
            "values": [torch.stack([each.float() for each in values]), totals, self.seen * 1],
        }


def test_it_still_gives_the_same_results():
    program, model = torch.export.load(FILE), Everything()
    model.load_state_dict(program.state_dict)
    assert program.range_constraints == {"length": range(8, 101)}
    assert program.state_dict["table.weight"][0].tolist() == [-1, -0.875, -0.75, -0.625]
    module, tokens = program.module(), torch.arange(13) * 3 % 5
    for _ in range(2):
        expected = model(tokens, {"shift": 1.5})
        assert_close(module(tokens, {"shift": 1.5}), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match="index 8 is out of bounds"):
        module(tokens * 2, {"shift": 1.5})
