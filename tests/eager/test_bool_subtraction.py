import numpy as np
import pytest

import stridewise as torch
import stridewise.nn.functional as F

XOR, NOT = r"two bool tensors.*`\^` or `logical_xor", "a bool tensor.*`~` or `logical_not"
REFUSED = {
    XOR: "mask - mask; mask - True; True - mask; mask.sub_(mask); mask.sub(mask, alpha=2)",
    NOT: """-mask; mask.neg_(); 1 - mask; mask - 1; 1.0 - mask; x - mask; mask - x; x - True;
        True - x; x.__isub__(mask); x.sub_(mask, alpha=2); x.sub(mask, alpha=2); x.sub_(True);
        torch.rsub(mask, 1); torch.sub(x, mask, out=x); x[:0] - mask[:0]""",
}


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("source", "advice"),
    [(each.strip(), advice) for advice, text in REFUSED.items() for each in text.split(";")],
)
def test_the_error_names_the_operator_to_use(source, advice, prepare):
    x, mask = torch.ones(2), torch.tensor([True, False])
    with pytest.raises(RuntimeError, match=advice) as raised:
        prepare(eval(f"lambda x, mask: {source}"))(x, mask)
    assert raised.type is RuntimeError
    assert (x.tolist(), mask.tolist()) == ([1, 1], [True, False])


def test_a_compiled_function_tells_true_from_one():
    subtract, x = torch.compile(lambda x, number: x - number), torch.ones(2)
    assert [subtract(x, 1).sum().item() for _ in range(5)] == [0] * 5
    with pytest.raises(RuntimeError, match=NOT):
        subtract(x, True)


def test_what_pytorch_allows_still_works():
    x, mask = torch.ones(2), torch.tensor([True, False])
    assert (x - np.True_).tolist() == x.clone().sub_(np.True_).tolist() == [0, 0]
    assert F.mse_loss(x, mask).item() == 2 * F.huber_loss(x, mask).item() == 0.5
    assert mask.diff().tolist() == [True]
