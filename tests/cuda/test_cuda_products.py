"""What reaches cuBLAS, and in which type."""

import contextlib

import pytest

import stridewise as torch
import stridewise.nn.functional as F
from tests.compiled import assert_same, noise, repeated, whole
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.devices import emulated_only, moved
from tests.cuda.emulator.machine import machine

pytestmark = pytest.mark.usefixtures("gpu")

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
LAYOUTS = {
    "plain": (lambda a, b: a @ b, (5, 7), (7, 3)),
    "transposed": (lambda a, b: a.t() @ b.t(), (7, 5), (3, 7)),
    "parts of rows": (lambda a, b: a[1:, 1:8] @ b[:, 2:], (5, 9), (7, 6)),
    "gaps in both": (lambda a, b: a[::2, ::2] @ b, (5, 8), (4, 3)),
    "repeated rows": (lambda a, b: a.expand(4, 7) @ b.expand(7, 3), (1, 7), (7, 1)),
    "vectors": (lambda a, b: (a[:, 0] @ a, a @ b, b @ b), (5, 7), (7,)),
    "a depth of one": (lambda a, b: a @ b, (5, 1), (1, 3)),
    "batches": (lambda a, b: a @ b.mT, (2, 3, 5, 7), (2, 3, 4, 7)),
    "one for the batch": (lambda a, b: a @ b, (5, 7), (2, 3, 7, 4)),
    "crossed batches": (lambda a, b: a @ b, (2, 1, 5, 7), (3, 7, 4)),
    "heads": (lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), (2, 5, 3, 4), (2, 6, 3, 4)),
    "nothing": (lambda a, b: (a @ b, torch.addmm(b.sum(0), a, b)), (5, 0), (0, 3)),
}
LAYERS = {
    "linear": (F.linear, (2, 5, 7), (3, 7), (3,)),
    "addmm": (lambda *x: torch.addmm(*x, beta=2, alpha=0.5), (3,), (5, 7), (7, 3)),
    "addmv": (torch.addmv, (5,), (5, 7), (7,)),
    "baddbmm": (lambda *x: torch.baddbmm(*x, alpha=0.25), (3,), (2, 5, 7), (2, 7, 3)),
    "addbmm": (torch.addbmm, (3,), (2, 5, 7), (2, 7, 3)),
    "shared": (torch.matmul, (5, 7), (2, 7, 3)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (2, 5, 7), (2, 3, 7)),
}


def operands(shapes, dtype):
    return [whole(*shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]


def with_gradients(function):
    def run(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        result = function(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach().sign())

    return run


@contextlib.contextmanager
def types_multiplied():
    before, found = machine.counts.copy(), set()
    yield found
    found |= {name.removeprefix("gemm of ") for name in machine.counts - before if "gemm" in name}


@pytest.fixture
def restored_precision():
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


@HALVES
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout(name, dtype):
    function, *shapes = LAYOUTS[name]
    assert_as_on_cpu(function, *operands(shapes, dtype), callee=function)


@HALVES
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name, dtype):
    function, *shapes = LAYERS[name]
    step = with_gradients(function)
    for callee in (step, None) if dtype is torch.bfloat16 else (step,):
        assert_as_on_cpu(step, *operands(shapes, dtype), callee=callee)


@emulated_only
@HALVES
@pytest.mark.parametrize("name", LAYERS)
def test_half_types_are_not_widened(name, dtype, monkeypatch):
    monkeypatch.delattr("tests.cuda.emulator.cupy.matmul")
    function, *shapes = LAYERS[name]
    with types_multiplied() as found:
        with_gradients(function)(*moved(operands(shapes, dtype), "cuda"))
    assert found == {dtype.name}


def test_a_bias_is_added_before_rounding():
    x, bias = (torch.tensor(each, device="cuda").half() for each in ([[2048, 1]], [-2048]))
    assert F.linear(x, torch.ones_like(x), bias).item() == 1


def test_a_layer_under_transforms():
    def per_sample(x, weight, bias):
        loss = torch.func.grad(lambda w, row: F.linear(row, w, bias).sum())
        return torch.func.vmap(loss, (None, 0))(weight, x)

    assert_as_on_cpu(per_sample, *operands(LAYERS["linear"][1:], torch.float16), callee=per_sample)


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_tf32_is_used_only_while_it_is_allowed(wrap, restored_precision):
    a, b = noise(2, 64, 64), noise(2, 64, 64, seed=1)
    multiply, on_gpu = wrap(lambda a, b: a @ b), (a.cuda(), b.cuda())
    for precision in ("highest", "high", "highest", "medium"):
        torch.set_float32_matmul_precision(precision)
        error = (repeated(multiply, *on_gpu)[-1].cpu() - a @ b).abs().max()
        assert error < 2e-5 if precision == "highest" else 2e-5 < error < 2e-2
    assert_same(multiply(*[x.double() for x in on_gpu]).cpu(), a.double() @ b.double())


def test_a_compiled_function_can_turn_tf32_off_for_one_product(restored_precision):
    def multiply(a, b):
        rounded = a @ b
        torch.backends.cuda.matmul.allow_tf32 = False
        precise = a @ b
        torch.set_float32_matmul_precision("high")
        return rounded, precise

    torch.set_float32_matmul_precision("high")
    factors = noise(64, 64).cuda(), noise(64, 64, seed=1).cuda()
    for results in repeated(torch.compile(multiply), *factors):
        assert_same(moved(results, "cpu"), moved(multiply(*factors), "cpu"), exact=True)


NEVER_IN_TF32 = {
    "dot": lambda a, b: a[0].dot(b[0]),
    "mv": lambda a, b: a.mv(b[0]),
    "solve": torch.linalg.solve,
    "lu_solve": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b),
    "lstsq": lambda a, b: torch.linalg.lstsq(a, b).solution,
    "householder_product": lambda a, b: torch.linalg.householder_product(a / 9, b[0]),
    "cholesky": lambda a, b: torch.linalg.cholesky(a + a.mT) + b,
    "svdvals": lambda a, b: torch.linalg.svdvals(a + b),
}


@pytest.mark.parametrize("name", NEVER_IN_TF32)
def test_tf32_spares_vectors_and_linear_algebra(name, restored_precision):
    torch.set_float32_matmul_precision("high")
    step = with_gradients(NEVER_IN_TF32[name])
    for callee in (step, None):
        assert_as_on_cpu(step, noise(9, 9) + 9 * torch.eye(9), noise(9, 9, seed=1), callee=callee)


def test_the_switches_for_tf32_agree(restored_precision):
    switches = torch.backends.cuda.matmul
    switches.allow_tf32 = True
    assert (torch.get_float32_matmul_precision(), switches.fp32_precision) == ("high", "tf32")
    switches.fp32_precision = "ieee"
    assert (torch.get_float32_matmul_precision(), switches.allow_tf32) == ("highest", False)
    with pytest.raises(RuntimeError, match="unknown precision"):
        switches.fp32_precision = "half"
