"""Which tensors may be overwritten between the forward and the backward pass."""

import pytest

from tests.eager.scenarios import assert_as_in_pytorch, outcome

OPERATIONS = """
    x.reciprocal()
    1/x
    2.5/x
    x**-1
    x.exp()
    x.norm()
    x.inverse()
    x.erfinv()
    linalg.svdvals(x).clone()
    F.cross_entropy(x,labels)
    F.binary_cross_entropy(x,x.detach().clone())
    F.scaled_dot_product_attention(x,x,x.clone())
"""


@pytest.mark.parametrize("victim", ["x", "labels", "result"])
@pytest.mark.parametrize("source", OPERATIONS.split())
def test_overwriting_is_an_error_where_it_is_in_pytorch(source, victim):
    def scenario(lib):
        leaf = lib.tensor([[0.25, 0.5], [0.75, 0.125]], dtype=lib.float64, requires_grad=True)
        names = {"x": leaf.clone(), "labels": lib.tensor([1, 0])}
        names |= {"F": lib.nn.functional, "linalg": lib.linalg}
        names["result"] = eval(source, names)
        loss = names["result"].sum()
        names[victim].detach().zero_()
        return outcome(loss.backward) or (leaf.grad * 1e6).round()

    assert_as_in_pytorch(scenario)
