"""What leads only to an empty operand gets a gradient of zeros. Optimizers tell that from None."""

import pytest

import stridewise

torch = pytest.importorskip("torch")

# `x` is 2 by 3, `e` is 0 by 3, `w` has three elements, and `none` chooses none of the rows.
CALLS = [
    "x.masked_scatter(none[:, None], e)",
    "x.clone().masked_scatter_(none[:, None], e)",
    "x.index_put((none,), e)",
    "x.index_put((index,), e, accumulate=True)",
    "x.index_add(0, index, e)",
    "x.index_copy(0, index, e)",
    "x.index_select(0, index)",
    "x.put(index, e)",
    "x.take(index)",
    "x.gather(0, indices)",
    "x.scatter(0, indices, e)",
    "x.scatter_add(0, indices, e)",
    "x.scatter_reduce(0, indices, e, 'amax')",
    "x.masked_select(none[:, None])",
    "t.cat([x, e])",
    "t.cat([e.flatten(), x, x], 1)",
    "e.softmax(0) + e.log_softmax(1)",
    "e.logsumexp(0)",
    "e.prod(0)",
    "e.cumsum(0).sort(0).values",
    "e.nanmedian()",
    "e.t() @ e",
    "F.linear(e, x)",
    "F.embedding(index, x)",
    "F.layer_norm(e, [3], w, w)",
    "F.rms_norm(e, [3], w)",
    "F.group_norm(e, 1, w, w)",
    "F.batch_norm(e, None, None, w, w, training=True)",
    "F.conv1d(e[..., None], x[..., None])",
    "F.cross_entropy(e, index, reduction='sum')",
    "t.cdist(e, x)",
]


def gradients(t, call, wrap=lambda function: function):
    leaves = {"x": t.ones(2, 3), "e": t.ones(0, 3), "w": t.ones(3)}
    names = {name: leaf.requires_grad_() for name, leaf in leaves.items()}
    names |= {"index": t.zeros(0).long(), "indices": t.zeros(0, 3).long()}
    names |= {"t": t, "F": t.nn.functional, "none": t.zeros(2).bool()}
    wrap(eval(f"lambda: {call}", names))().sum().backward()
    return {name: leaf.grad.tolist() for name, leaf in leaves.items() if leaf.grad is not None}


@pytest.mark.parametrize("call", CALLS)
def test_the_same_operands_get_gradients(call):
    expected = gradients(torch, call)
    assert gradients(stridewise, call) == expected
    assert gradients(stridewise, call, stridewise.compile) == expected
