"""Attention's kernels, against eager mode on the CPU."""

import functools
import math

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from tests.compiled import assert_same, noise
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.devices import moved
from tests.cuda.test_cuda_products import with_gradients

pytestmark = pytest.mark.usefixtures("gpu")


def heads(queries, keys, width=8, value_width=None, batch=(2,), shared=None, dtype=torch.float32):
    shapes = [(*batch, queries, width), (*(shared or batch), keys, width)]
    shapes.append((*shapes[1][:-1], value_width or width))
    return [noise(*shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]


def blinding(queries, keys):
    """One query sees nothing, and another nothing in the first tile."""
    mask = noise(queries, keys) > -0.5
    mask[1], mask[2, :64] = False, False
    return mask


def step(mask=None, **options):
    def attend(query, key, value):
        moved_mask = None if mask is None else masks[query.device.type]
        return F.scaled_dot_product_attention(query, key, value, moved_mask, **options)

    def run(*operands):
        leaves = [each.detach().requires_grad_() for each in operands]
        result = attend(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach() + 1)

    masks = {device: moved(mask, device) for device in ("cpu", "cuda")}
    return run


CASES = {
    "several tiles": lambda: (step(), heads(70, 131)),
    "causal, more keys": lambda: (step(is_causal=True), heads(67, 140, batch=(1,))),
    "causal, more queries": lambda: (step(is_causal=True, scale=-2), heads(140, 67, batch=(1,))),
    "a bool mask": lambda: (step(blinding(9, 70)), heads(9, 70)),
    "a float mask": lambda: (step(blinding(9, 70).float().log() * 2 + noise(70)), heads(9, 70)),
    "padding": lambda: (step(noise(2, 1, 9) > 0, is_causal=True), heads(9, 9)),
    "groups": lambda: (step(enable_gqa=True), heads(5, 7, batch=(2, 4), shared=(2, 2))),
    "odd widths": lambda: (step(), heads(5, 7, 19, 35, batch=())),
    "wide doubles": lambda: (step(), heads(18, 7, 512, 130, batch=(), dtype=torch.float64)),
    "split heads": lambda: (step(), [x.transpose(0, 1) for x in heads(2, 2, batch=(9,))]),
    "float16": lambda: (step(), heads(5, 7, dtype=torch.float16)),
    "bfloat16": lambda: (step(), heads(5, 7, dtype=torch.bfloat16)),
}


@pytest.mark.parametrize("name", CASES)
def test_eagerly(name):
    function, operands = CASES[name]()
    assert_as_on_cpu(function, *operands, callee=function)


@pytest.mark.parametrize("name", ["a bool mask", "groups", "split heads", "bfloat16"])
def test_compiled(name):
    function, operands = CASES[name]()
    assert_as_on_cpu(function, *operands)


def by_hand(query, key, value, fill=-math.inf):
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device)
    visible = visible.tril(-1 if fill > -math.inf else 0)  # With -1, a query sees nothing.
    return scores.masked_fill(~visible, fill).softmax(-1) @ value


@pytest.mark.parametrize(
    "attend",
    [F.scaled_dot_product_attention, by_hand, functools.partial(by_hand, fill=-1e9)],
    ids=["fused", "by hand", "by hand with a finite fill"],
)
def test_one_kernel_goes_forward_and_one_back(attend):
    function, operands = with_gradients(attend), heads(70, 70)
    assert_as_on_cpu(function, *operands)
    report = torch.explain(function)(*moved(operands, "cuda"))
    names = [each.name for each in report.kernels if "sw::attention" in each.source]
    assert [name.split()[-1] for name in names] == ["(attention)", "(attention_gradients)"]
    assert not report.fallbacks


@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, by_hand], ids=["fused", "by hand"]
)
def test_sizes_that_change(attend):
    function = with_gradients(attend)
    compiled = torch.compile(function)
    for length, width in ((5, 8), (9, 8), (13, 8), (67, 8), (9, 12), (11, 20)):
        operands = heads(length, length + 1, width)
        assert_same(moved(compiled(*moved(operands, "cuda")), "cpu"), function(*operands))


def test_under_verification():
    function = with_gradients(by_hand)
    assert_as_on_cpu(function, *heads(9, 9), callee=torch.compile(function, verify=True))


def test_a_batch_of_gradients():
    def per_sample(*operands):
        loss = torch.func.grad(lambda *x: F.scaled_dot_product_attention(*x).square().sum())
        return torch.func.vmap(loss, (0, None, None))(operands[0], operands[1][0], operands[2][0])

    assert_as_on_cpu(per_sample, *heads(5, 7), callee=per_sample)


def test_a_nan_spoils_only_its_own_query():
    query, key, value = heads(5, 7)
    query[0, 1, 2] = math.nan
    attend = F.scaled_dot_product_attention
    assert_as_on_cpu(attend, query, key, value, callee=attend)


def test_the_scores_are_never_stored():
    length = 256
    operands = moved(heads(length, length, 2, batch=()), "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()(*operands)
    assert torch.cuda.max_memory_allocated() - before < length * length
