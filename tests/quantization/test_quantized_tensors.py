"""Quantized tensors: against PyTorch, and that nothing takes their integers for values."""

import copy
import pickle
import platform

import numpy as np
import pytest

import stridewise as torch
from stridewise.eager.core.declare import FUNCTIONS
from stridewise.eager.ops.quantized.tensor import QuantizedTensor
from tests.eager.scenarios import assert_as_in_pytorch, outcome
from tests.quantized import examples, parts

INF, NAN = float("inf"), float("nan")
on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="PyTorch rounds differently on other processors"
)


def near_ties(lib, scale):
    random = np.random.default_rng(0)
    values = ((random.integers(-150, 150, 300) + 0.5) * scale).astype(np.float32)
    return lib.from_numpy(values + np.spacing(values) * random.integers(-2, 3, 300).astype("f4"))


@on_x86
@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32"])
@pytest.mark.parametrize("scale", [1.0, 0.37, 0.0123, 0.0, -0.5])
def test_rounding_is_pytorchs_to_the_bit(dtype, scale):
    def scenario(lib):
        edges = lib.tensor([NAN, INF, -INF, 1e30, -1e30, 0.0])
        x, kind = lib.cat([near_ties(lib, scale), edges]), getattr(lib, dtype)
        scales = lib.tensor([scale], dtype=lib.float64)
        made = [lib.quantize_per_tensor(x, scale, zero, kind) for zero in (0, 3, 100)]
        if dtype == "qint32":  # PyTorch overflows when it dequantizes the least level.
            made[1:] = [[each.int_repr(), each[:300] if scale else None] for each in made[1:]]
        made += [lib.quantize_per_channel(x[None], scales, lib.tensor([3]), 0, kind)]
        if dtype != "qint32" and scale:
            made += [lib.quantize_per_channel(x[None, :300], scales, lib.tensor([2.3]), 0, kind)]
        return parts(made)

    assert_as_in_pytorch(scenario)


def dynamically(lib):
    x = near_ties(lib, 0.01)
    inputs = [x * gain for gain in (1, 0, 1e-3, 1e-5, 1e-42, 1e30)]
    inputs += [each * gain for each in (x.abs(), -x.abs(), x + 1) for gain in (1, 1e-4)]
    quantize = lib.quantize_per_tensor_dynamic
    made = [
        quantize(each, dtype, reduced)
        for each in inputs
        for dtype in (lib.qint8, lib.quint8, lib.float16)
        for reduced in (False, True)
    ]
    bad = x[:0], x / 0, x * NAN, x.double()
    return parts(made), [outcome(quantize, each, lib.qint8, False) for each in bad]


@on_x86
def test_dynamic_quantization():
    assert_as_in_pytorch(dynamically)


@on_x86
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_fake_quantization_and_its_gradient(dtype):
    def scenario(lib):
        x = lib.cat([near_ties(lib, 0.37), lib.tensor([NAN, -INF, -0.0])])
        x, scale = x.to(getattr(lib, dtype))[None].requires_grad_(), lib.tensor([0.37])
        zeros = lib.tensor([3]).int(), lib.tensor([2.3])
        results = [lib.fake_quantize_per_channel_affine(x, scale, z, 0, -99, 99) for z in zeros]
        results += [lib.fake_quantize_per_tensor_affine(x, 0.37, 3, -99, 99)]
        results += [lib.fake_quantize_per_tensor_affine(x, scale, zeros[0], -99, 99)]
        return [(y, lib.autograd.grad(y.sum(), x)) for y in results]

    assert_as_in_pytorch(scenario)


EXPRESSIONS = """
    q, c, f, isinstance(q, lib.Tensor), lib.is_tensor(q), q.is_quantized, x.is_quantized
    tuple(q.shape), q.size(1), q.stride(), q.numel(), lib.numel(q), len(q), q.element_size()
    q.requires_grad, q.grad, q.is_floating_point(), q.type(), str(q.device), f"{q[0, 0]:.2f}"
    [(lib.iinfo(d).min, lib.iinfo(d).max, d.itemsize) for d in (lib.qint8, lib.quint8, lib.qint32)]
    isinstance(q.qscheme(), lib.qscheme), q.qscheme() == lib.per_tensor_affine
    lib.dequantize([q, c]), lib.dequantize(q), x.double().dequantize()
    lib.int_repr(q), lib.q_scale(q)
    Q(x, t([0.1]), t(1.7), lib.qint8), Q(x, 0.1, t(1), lib.quint8), Q(x.t(), 1, 0, lib.qint32)
    Q([x, x * 2], t([0.1, 0.2]), t([1, 2]), lib.qint8)
    Q(x.clone().requires_grad_(), 1, 0, lib.qint8).dequantize()
    Q(lib.ones(2, 3, 4, 5).permute(0, 3, 1, 2), 1, 0, lib.qint8).dequantize().stride()
    C(x, t([0.1, 0.2, 0.3]), t([1, 2, 3]).int(), axis=1, dtype=lib.qint8)
    Q(x, 1, 128, lib.qint8)
    Q(x, t(1.0), t(-1), lib.quint8)
    Q(x, 1, 0.0, lib.qint8)
    Q(x, 1, 0, lib.int8)
    Q(x.half(), 1, 0, lib.qint8)
    Q(q, 1, 0, lib.qint8)
    Q(x, t([0.1, 0.2]), t(0), lib.qint8)
    C(x, t([0.1, 0.2]), t([1, 2]), -2, lib.qint8)
    C(x, t([0.1, 0.2]), t([1, 200]), 0, lib.qint8)
    C(x, t([1, 2]), t([1, 2]), 0, lib.qint8)
    C(x, t([0.1, 0.2]), t([1]), 0, lib.qint8)
    c.q_scale()
    q.q_per_channel_scales()
    x.int_repr()
    q.T, q.mT, q.t().clone(), q.t().contiguous(), q.t().clone().stride(), q.data, q.detach()
    q.view(6), q.reshape(3, 2), q.expand(2, 2, 3), q.diagonal(), q.unfold(1, 2, 1), q.split(1)
    q[1, 1:], q[[1, 0]], q[x > 0], q.flip(0), q.repeat(1, 2), q.index_select(0, t([1])), list(q)
    lib.cat([q, q]), lib.stack([q, q], 1), lib.cat([q, Q(x, 0.5, 0, lib.qint8)])
    c[0], c[1:], c[:, 1:], c[None], c[0, 1], c[None].squeeze(), c.view(2, 3, 1), c.split(1), list(c)
    c.clone(), c.to(copy=True), c[:, 1:].contiguous(), c.unsqueeze(2), c.narrow(1, 1, 2)
    c.t()
    c[[1, 0]]
    q.to(lib.qint8) is q, q.to("cpu") is q, q.cpu() is q, q.contiguous() is q, q.to(q) is q
    q == x, q > 0, x <= c, q[0, 0].item(), float(q[0, 1]), bool(q[0, 2])
    q.equal(q.clone()), q.equal(x), x.equal(q), lib.equal(c, c), c.equal(f), q.equal(q.flip(0))
    q.equal(Q(x * 2, 0.2, 3, lib.qint8)), q.equal(Q(x, 0.1, 3, lib.qint32))
    q.copy_(x * 2), c.copy_(x * 2)
    q.copy_(Q(x, 0.5, 0, lib.qint8)), c.copy_(C(x, t([0.5, 0.2]), t([1, 2]), 0, lib.quint8))
    q.copy_(Q(x, 0.5, 0, lib.quint8))
    q[0].fill_(1), q
    q.fill_(np.float32(1))
    q.clone().fill_(1), q.int_repr().zero_(), q
    q.__setitem__(0, 1.0), q.__setitem__((1, slice(2)), x[0, :2]), q
    q.__setitem__(0, q[1]), q
    q.requires_grad_()
    q + q
    q.sum()
    lib.zeros(2, dtype=lib.qint8)
"""


@pytest.mark.parametrize("source", [line.strip() for line in EXPRESSIONS.strip().splitlines()])
def test_as_in_pytorch(source):
    def scenario(lib):
        names = dict(zip("xqcf", examples(lib)), lib=lib, t=lib.tensor, np=np)
        names |= {"Q": lib.quantize_per_tensor, "C": lib.quantize_per_channel}
        return parts(outcome(eval, source, names))

    assert_as_in_pytorch(scenario)


def test_printing(monkeypatch):
    monkeypatch.setattr("stridewise.eager.core.branding.package", "torch")

    def scenario(lib):
        _, q, c, f = examples(lib)
        return [repr(each) for each in (q, c, f, q[0, 0], q[:0], q.repeat(30, 30))]

    assert_as_in_pytorch(scenario)


def test_views_follow_the_channels():
    x = torch.arange(24.0).view(2, 3, 4)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 2, 3])
    c = torch.quantize_per_channel(x, scales, zeros, 1, torch.quint8)
    for pick in (
        lambda x: x[1],
        lambda x: x[..., 2],
        lambda x: x[:, ::2, None],
        lambda x: x[:0],
        lambda x: x[:, :0],
        lambda x: x.unbind(1)[2],
        lambda x: x.view(2, 3, 2, 2),
        lambda x: x.flatten(),
        lambda x: x[x > 3],
    ):
        assert pick(c).dequantize().shape == pick(c.dequantize()).shape
        torch.testing.assert_close(pick(c).dequantize(), pick(c.dequantize()))
    with pytest.raises(RuntimeError, match="along one dimension"):
        c.view(6, 4)


def test_a_write_is_rounded_to_the_targets_grid():
    x, q, c, _ = examples(torch)
    q[0] = torch.quantize_per_tensor(x[1], 0.5, 0, torch.qint8)
    c[:, 0] = 2
    assert q.dequantize()[0].tolist() == [1, 2, 3]
    assert c.int_repr()[:, 0].tolist() == [21, 12]


def test_the_grid_is_the_tensors_own():
    scales, zeros = torch.ones(2, dtype=torch.float64), torch.zeros(2, dtype=torch.int64)
    q = torch.quantize_per_tensor(torch.ones(2), scales[0], zeros[0], torch.qint8)
    c = torch.quantize_per_channel(torch.ones(2), scales, zeros, 0, torch.qint8)
    for each in (scales, zeros, c.q_per_channel_scales(), c.q_per_channel_zero_points()):
        each.add_(5)
    assert q.dequantize().tolist() == c.dequantize().tolist() == [1, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, q: x + q,
        lambda x, q: x @ q.T,
        lambda x, q: x.copy_(q),
        lambda x, q: x.__setitem__(0, q[0]),
        lambda x, q: x[q],
        lambda x, q: x.to(q),
        lambda x, q: x.to(torch.qint8),
        lambda x, q: x.char().view(torch.qint8),
        lambda x, q: x.sum(dtype=torch.qint32),
        lambda x, q: torch.tensor([1], dtype=torch.qint8),
        lambda x, q: torch.full((1,), 1, dtype=torch.qint8),
        lambda x, q: torch.tensor(q),
        lambda x, q: torch.as_tensor(q, dtype=torch.float32),
        lambda x, q: torch.cat([x, q]),
        lambda x, q: torch.add(x, x, out=q),
        lambda x, q: torch.index_select(q, 0, torch.tensor([0]), out=x),
        lambda x, q: torch.nn.functional.linear(x, q),
        lambda x, q: torch.nn.Parameter(q, False),
        lambda x, q: torch.vmap(torch.neg)(q),
        lambda x, q: np.asarray(q),
        lambda x, q: np.from_dlpack(q),
        lambda x, q: q.tolist(),
        lambda x, q: q.float(),
        lambda x, q: q.to(torch.int8),
        lambda x, q: q.view(torch.int8),
        lambda x, q: q.untyped_storage(),
        lambda x, q: q.real,
    ],
)
def test_what_is_unsupported_says_so(use):
    x, q, *_ = examples(torch)
    with pytest.raises(NotImplementedError, match="quantize"):
        use(x, q)


def test_no_other_function_gives_a_tensor():
    _, q, *_ = examples(torch)
    others = {each for each in FUNCTIONS.values() if each.__name__ not in QuantizedTensor._handlers}
    results = {each.__name__: outcome(each, q) for each in others}
    assert len(results) > 400
    assert not [name for name, x in results.items() if isinstance(x, torch.Tensor) and x is not q]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_grids_views_and_attributes(duplicate):
    _, q, c, f = examples(torch)
    q.note = "kept"
    originals = [q, q[1], c, f, torch.qint8, torch.per_channel_affine]
    copies = duplicate(originals)
    assert all(map(torch.equal, copies[:4], originals)) and copies[4:] == originals[4:]
    copies[1].fill_(0)
    assert copies[0].note == "kept" and copies[0][1, 0].item() == 0 and q[1, 0].item() == 1


def test_as_a_buffer():
    x, q, *_ = examples(torch)
    source, target = torch.nn.Module(), torch.nn.Module()
    source.register_buffer("weight", q)
    target.register_buffer("weight", torch.quantize_per_tensor(x, 9.0, 0, torch.qint8))
    target.half().cpu().load_state_dict(source.state_dict())
    assert target.weight.equal(q)
