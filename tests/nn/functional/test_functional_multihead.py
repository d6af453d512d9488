"""The function behind `MultiheadAttention`, with the arguments that the layer never passes."""

import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")


def attend(lib, shapes, **options):
    generator = np.random.default_rng(0)

    def numbers(*shape):
        return lib.tensor(generator.normal(size=shape))

    query, source = numbers(3, 2, 4), numbers(5, 2, 4)
    options |= {name: numbers(*shape) for name, shape in shapes.items()}
    weights = numbers(12, 4), numbers(12), None, None, True, 0.0, numbers(4, 4), None
    forward = lib.nn.functional.multi_head_attention_forward
    return forward(query, source, source, 4, 2, *weights, **options)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"attn_mask": (3, 5)}, {"average_attn_weights": False}),
        ({"static_k": (4, 6, 2), "static_v": (4, 6, 2)}, {}),
        ({f"{each}_proj_weight": (4, 4) for each in "qkv"}, {"use_separate_proj_weight": True}),
    ],
)
def test_output_and_weights(shapes, options):
    for ours, theirs in zip(*[attend(lib, shapes, **options) for lib in (stridewise, torch)]):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)
        assert ours.stride() == theirs.stride()
