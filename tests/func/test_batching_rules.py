"""Every primitive under `vmap` equals a loop, whichever of its operands have a batch.

The operands come from real programs: each is run on a few seeds, forward and backward, while a
spy notes every call of a primitive.
"""

import contextlib
import functools
import itertools
from unittest import mock

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import linalg
from stridewise.eager.core.elementwise import Elementwise
from stridewise.eager.core.primitive import HANDLERS, PRIMITIVES
from stridewise.eager.core.state import EVERY_KEY, local
from stridewise.eager.core.writes import WRITE, write
from stridewise.eager.ops.algebra import packed
from stridewise.eager.ops.algebra.products import WIDE_MATMUL
from stridewise.eager.ops.neural.recurrences import STEPS
from stridewise.eager.ops.reduction.scans import CUMMAX, CUMMIN
from stridewise.eager.ops.sparse.primitives import SEGMENT_DOT, SEGMENTS
from stridewise.func import vmap
from stridewise.func._levels import as_tuple
from stridewise.testing import assert_close

SAMPLES = 3
MOST_CALLS = 6  # Of one primitive, with different specs or attributes.
DYNAMIC = {"nonzero", "unique", "bincount", "repeated_positions", "sparse_meetings"}
# They have no tensor operand, so only a level's randomness can give them a batch.
FACTORIES = {"empty", "full", "iota", "eye", "random_bits"}


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def ints(high, *shape):
    return torch.randint(high, shape)


def positive_definite():
    a = real(2, 3, 3)
    return a @ a.mT + torch.eye(3)


def views():
    x = real(2, 1, 4, 4)
    yield x.view(8, 4), x.unsqueeze(1), x.squeeze(), x.expand(3, 2, 5, 4, 4), x.unfold(2, 2, 1)
    yield (
        x.permute(3, 1, 0, 2),
        x[..., 1::2],
        x[1],
        x.diagonal(1, 2, 3),
        x.as_subclass(torch.Tensor),
    )
    yield *x.split([1, 3], 2), *x.unbind(3)


def quantized_products():
    codes = (ints(255, 20, 16) - 128).to(torch.int8)
    weight, x = packed.pack(codes, torch.rand(20, 2) / 128, 8), real(3, 16).float()
    yield (
        packed.packed_linear(packed.rounded_to_int8(x, 8), *weight, 20, 8),
        torch._int_mm(codes, codes.t()),
    )
    halves = real(3, 1).half(), real(1, 2).half()
    yield (WIDE_MATMUL(*halves, scale=0.5),)  # Only a GPU's layers call it.


def copies():
    x = real(3, 4)
    yield x.t().float(), torch.cat([x, real(2, 4)]), x.flip(1), x.roll(1, 0), F.pad(x, (1, 2))
    yield torch.linspace(real().detach(), real().detach(), 5), torch.complex(x, real(4))
    yield x.detach().half().nextafter(real(4).detach().half()), *x.frexp(), x.clone().copy_(real(4))


def reductions():
    x = real(3, 4, 2)
    yield (
        x.sum(1),
        x.prod(0, True),
        x.amax((0, 2)),
        x.amin(),
        real().amax(),
        ints(2, 3).bool().sum(),
    )
    yield x.clone().requires_grad_().max(), x.clone().requires_grad_().min()
    yield *x.max(1), *x.min(2, True), x.cumsum(1), x.cumprod(0), x.logcumsumexp(2), *x.sort(1)
    yield *x.cummax(1), *x.cummin(0), x.softmax(1), x.log_softmax(0), *x.topk(2, 1)
    yield CUMMAX(x, dim=1), CUMMIN(x, dim=0), (x > 0.5).nonzero_static(size=4)
    yield (F.ctc_loss(real(4, 2, 3), 1 + ints(2, 2, 2), (4, 3), (2, 1)),)
    yield STEPS["LSTM"](real(3, 2, 8), real(8, 2), real(8), real(2, 2), real(2, 2))
    yield STEPS["GRU"](real(3, 2, 6), real(6, 2), real(6), real(2, 2))
    yield F.layer_norm(x, (2,), real(2), real(2)), F.group_norm(x, 2)
    yield x.detach().histc(4), *x.detach().histogram(3)


def products():
    yield real(2, 3) @ real(3, 4), real(5, 2, 3) @ real(3), real(2, 1, 2, 3) @ real(4, 3, 2)
    yield (real(3, 1) @ real(1, 2),)
    yield (
        F.grouped_mm(real(5, 4).float(), real(2, 4, 4).float(), offs=ints(6, 2).sort()[0].int()),
    )


def convolutions():
    yield F.conv2d(real(2, 4, 5, 5), real(6, 2, 3, 2), stride=(2, 1), padding=1, groups=2), real(1)
    yield (F.conv1d(real(1, 2, 6), real(3, 2, 2), dilation=2),)


def attention():
    q, k, v = real(2, 2, 3, 4), real(2, 2, 5, 4), real(2, 2, 5, 3)
    attend = F.scaled_dot_product_attention
    yield attend(q, k, v), attend(q, k, v, is_causal=True), attend(q, k, v, real(3, 5).detach())
    yield (attend(q, k, v, (ints(3, 2, 1, 3, 5) > 0) | (torch.arange(5) == 0)),)


def images():
    x = real(2, 2, 5, 4)
    yield F.max_pool2d(x, 2, 1), F.avg_pool2d(x, 3, 2, 1), F.unfold(x, 2)
    yield F.interpolate(x, (7, 3)), F.interpolate(x, (7, 3), mode="bilinear")


def losses():
    x, target = real(4, 3, 2), ints(3, 4, 2)
    yield F.cross_entropy(x, target), F.nll_loss(x, target)


def indexing():
    x, rows = real(4, 3, 2), torch.randperm(4)[:3]
    yield x[ints(4, 2, 2)], x[:, ints(3, 2), ints(2, 2)], x.index_put((rows,), real(3, 3, 2))
    yield x.index_reduce(0, ints(4, 5), real(5, 3, 2), "amax"), torch.isin(ints(5, 4), ints(5, 2))
    yield torch.searchsorted(real(5).sort()[0], x), torch.searchsorted(x.sort()[0], real(4, 3, 1))


def spectra():
    x = real(3, 4)
    yield torch.fft.fft(x, dim=0), torch.fft.irfft(torch.fft.rfft(x))


def matrices():
    a, square, b = positive_definite(), real(3, 3), real(2, 3, 1)
    yield linalg.solve(a, b), linalg.solve(square, b), linalg.solve_triangular(a, b, upper=True)
    yield a.det(), *a.slogdet(), b.cholesky_solve(linalg.cholesky(a)), *linalg.qr(real(3, 2))
    yield *linalg.lu(square), *linalg.svd(square), linalg.svdvals(a), *linalg.eigh(a)
    yield linalg.eigvalsh(a), linalg.eigvals(square), linalg.pinv(b), square.matrix_exp()
    yield *square.detach().geqrf(), linalg.ldl_solve(*linalg.ldl_factor(a.detach()), b.detach())


def sparse_matrices():
    starts, columns = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 2, 0, 1, 2])
    a, terms = torch.sparse_csr_tensor(starts, columns, real(5), (3, 3)), real(5, 2).detach()
    yield a @ real(3, 2), (a @ a).values(), torch.sparse.softmax(a.to_sparse_coo(), 1).values()
    yield [segments(terms, starts, dims=()) for segments in SEGMENTS.values()]
    yield (SEGMENT_DOT(terms, terms[:, :1], starts, dims=(), order=(), checks=False),)
    yield (F.embedding(ints(4, 3), real(4, 2), sparse=True),)


PROGRAMS = (
    views, copies, reductions, products, convolutions, attention, images, losses, indexing, spectra,
    matrices, quantized_products, sparse_matrices,
)  # fmt: skip


@contextlib.contextmanager
def spying():
    calls = []

    def spy(primitive, keys, operands, attrs):
        calls.append((primitive, list(operands), attrs))
        return primitive.dispatch(keys, operands, attrs)

    state, key = local.state, EVERY_KEY + 1
    with mock.patch.dict(HANDLERS, {key: spy}):
        state.included, state.allowed = state.included | key, state.allowed | key
        try:
            yield calls
        finally:
            state.included, state.allowed = state.included & ~key, state.allowed & ~key


def calls_of(program, seed):
    torch.manual_seed(seed)
    with spying() as calls:
        results = [each for group in program() for each in group if each.requires_grad]
        sum((each * each).real.sum() for each in results).backward()
    return calls


@functools.cache
def recorded():
    """For each primitive: attributes, and the operands of each sample."""
    found = {}
    for program in PROGRAMS:
        for calls in zip(*[calls_of(program, seed) for seed in range(SAMPLES)], strict=True):
            primitive, operands, attrs = calls[0]
            key = repr(([getattr(each, "_spec", each) for each in operands], attrs))
            samples = [[x.detach() if torch.is_tensor(x) else x for x in c[1]] for c in calls]
            found.setdefault(primitive, {})[key] = attrs, samples
    return {primitive: list(cases.values())[:MOST_CALLS] for primitive, cases in found.items()}


ATTRIBUTES = {"polygamma": {"order": 2}}


def elementwise_cases(primitive):
    """Operands of different ranks, and with a 0-d one whose wider dtype must not count."""
    is_float = torch.float32.kind in primitive.accepts
    narrow, wide = (torch.float32, torch.float64) if is_float else (torch.int32, torch.int64)

    def operand(at, shape):
        values = torch.rand(shape) if is_float else ints(5, *shape) + 1
        return values > 0.5 if at < primitive.conditions else values.to(narrow if shape else wide)

    count = len(primitive.operand_names)
    for shapes in ([(2, 3), (3,), (), (2, 1)], [()] * 4):
        samples = [[*map(operand, range(count), shapes)] for _ in range(SAMPLES)]
        yield ATTRIBUTES.get(primitive.name, {}), samples


def assert_equals_loop(primitive, attrs, samples, dims):
    def function(*operands):
        if primitive is WRITE:
            return (write(operands[0].clone(), operands[1]),)
        return as_tuple(primitive(*operands, **attrs))

    columns = list(zip(*samples))
    columns = [[each[0]] * SAMPLES if dim is None else each for each, dim in zip(columns, dims)]
    expected = [torch.stack(each) for each in zip(*map(function, *columns))]
    batches = [
        each[0] if dim is None else torch.stack(each, dim) for each, dim in zip(columns, dims)
    ]
    assert_close(list(vmap(function, dims)(*batches)), expected, equal_nan=True)


def is_built_in(primitive):
    """Capture and custom operators make primitives too, below the transforms."""
    of_capture = "fourier_lines", "loop", "numpy", "recall"
    return primitive.name not in of_capture and "::" not in primitive.name


NAMES = [name for name, each in PRIMITIVES.items() if is_built_in(each)]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in DYNAMIC | FACTORIES])
def test_a_primitive_equals_a_loop(name):
    primitive = PRIMITIVES[name]
    cases = recorded().get(primitive, [])
    if isinstance(primitive, Elementwise):
        torch.manual_seed(0)
        cases = [*cases[:1], *elementwise_cases(primitive)]
    assert cases, f"no program here calls {name}"
    for attrs, samples in cases:
        choices = [(0, None) if torch.is_tensor(each) else (None,) for each in samples[0]]
        everything = tuple(None if each == (None,) else -1 for each in choices)
        for dims in itertools.product(*choices):
            if 0 in dims:
                assert_equals_loop(primitive, attrs, samples, dims)
        if name != "view":  # With the batch last, the samples have gaps.
            assert_equals_loop(primitive, attrs, samples, everything)


@pytest.mark.parametrize("name", sorted(DYNAMIC))
def test_a_primitive_whose_values_decide_its_shape_is_refused(name):
    assert PRIMITIVES[name].rule is None
    with pytest.raises(RuntimeError, match="dynamic shape"):
        vmap(PRIMITIVES[name])(torch.ones(2, 3, dtype=torch.int64))


def test_factories_serve_every_sample():
    def function(x):
        return torch.empty(2).fill_(x), torch.full((2,), 3.0), torch.arange(2), torch.eye(2)

    xs = torch.arange(3.0)
    assert_close(list(vmap(function)(xs)), [torch.stack(each) for each in zip(*map(function, xs))])


def test_different_random_bits_are_those_of_a_loop():
    torch.manual_seed(0)
    expected = torch.stack([torch.rand(4) for _ in range(3)]), torch.rand(2)
    torch.manual_seed(0)
    drawn = vmap(lambda x: torch.rand(4), randomness="different")(torch.ones(3))
    assert_close((drawn, torch.rand(2)), expected)


def test_the_work_does_not_grow_with_the_batch():
    def primitives_run(size):
        x = torch.ones(size, 3)
        with spying() as calls:
            vmap(lambda x: x.outer(x).softmax(0).det())(x)
        return [call[0] for call in calls]

    assert primitives_run(2) == primitives_run(50)
