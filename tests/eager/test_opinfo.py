"""PyTorch's own operator samples (OpInfo), run on both libraries for every operator that we have.

The compiled modes take one sample of some entries, unless `STRIDEWISE_ALL_SAMPLES` is set.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable

import ml_dtypes
import numpy as np
import pytest

import stridewise

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

pytestmark = pytest.mark.filterwarnings(
    "ignore", "error::stridewise.capture.events.CompilerWarning"
)


@dataclasses.dataclass(frozen=True)
class Mode:
    dtypes: tuple
    gradients: bool = False
    prepare: Callable = lambda operator: operator
    is_quick: bool = False


def compiled(operator):
    return stridewise.compile(lambda *args, **kwargs: operator(*args, **kwargs))


QUICK = "STRIDEWISE_ALL_SAMPLES" not in os.environ


MODES = {
    "eager": Mode((torch.float32, torch.int64)),
    "gradients": Mode((torch.float64,), gradients=True),
    "compiled": Mode((torch.float32, torch.int64), prepare=compiled, is_quick=QUICK),
    "compiled gradients": Mode((torch.float64,), True, compiled, QUICK),
}

# The entries that are known to differ, by name and mode. One that stops differing fails too.
KNOWN_DIFFERENCES: dict[tuple[str, str], str] = {
    ("nn.functional.triplet_margin_with_distance_loss", mode): "its samples hold a PyTorch module"
    for mode in MODES
} | {
    ("as_strided_scatter", mode): "PyTorch's gradient fails its own gradcheck"
    for mode in ("gradients", "compiled gradients")
}

# Equal elements may come in any order, and random integers often are equal.
FREE_TIES = {"topk", "kthvalue", "median", "nanmedian", "mode"}
# Uninitialised memory, and factors that are unique only up to sign.
FREE_VALUES = ("empty", "new_empty", "resize_", "svd", "eig", "qr", "pca")

SAMPLES_DRAWN, SAMPLES_RUN = 12, 4
QUICK_STRIDE, SLOW_TO_COMPILE = 5, {"nn.functional.ctc_loss"}
TOLERANCES = {2: 3e-2, 4: 2e-4, 8: 1e-6}  # By the bytes in a real number.


def find(library, name):
    """The operator as a function, which PyTorch may have only as a method or a property."""
    path = name.split(".")
    if callable(functools.reduce(lambda owner, part: getattr(owner, part, None), path, torch)):
        return functools.reduce(getattr, path, library)
    member = getattr(library.Tensor, name)
    return member if callable(member) else lambda tensor: getattr(tensor, name)


def is_implemented(entry):
    try:
        find(stridewise, entry.name)
    except AttributeError:
        return False
    return True


def rebuild(library, value, tensors):
    """An argument for `library`. Tensors keep their strides, get new memory and are collected."""
    if isinstance(value, torch.Tensor):
        memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy().copy()
        dtype = rebuild(library, value.dtype, tensors)
        flat = library.from_numpy(memory).view(dtype) if memory.size else library.ones(0).to(dtype)
        tensor = flat.as_strided(tuple(value.shape), value.stride(), value.storage_offset())
        tensor = tensor.conj_physical() if value.is_conj() else tensor
        tensors.append(tensor.detach().requires_grad_(value.requires_grad))
        return tensors[-1]
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return getattr(library, str(value).removeprefix("torch."))
    if isinstance(value, dict):
        return {key: rebuild(library, item, tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [rebuild(library, item, tensors) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return str(value) if isinstance(value, torch.device) else value


def leaves(value):
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def as_array(library, value):
    if not isinstance(value, library.Tensor):
        return np.array(value)
    value = value.detach().resolve_conj().resolve_neg()
    if value.dtype is library.bfloat16:
        return value.float().numpy().astype(ml_dtypes.bfloat16)
    return value.numpy().copy()


def weighted_sum(library, tensors):
    """A real scalar that depends on every element differently."""
    total = 0
    for tensor in tensors:
        weights = np.linspace(0.5, 1.5, tensor.numel()).reshape(tuple(tensor.shape))
        weights = weights * (1 + 0.5j) if tensor.is_complex() else weights
        total = total + (tensor * library.from_numpy(np.asarray(weights))).real.sum()
    return total


def observe(library, operator, sample, gradients):
    """What a caller can see, by name: results, the inputs afterwards, aliasing and gradients."""
    inputs = []
    args, kwargs = rebuild(library, ((sample.input, *sample.args), sample.kwargs), inputs)
    results = leaves(operator(*args, **kwargs))
    seen = {f"result {at}": result for at, result in enumerate(results)}
    seen |= {f"input {at}": input for at, input in enumerate(inputs)}
    tensors = [result for result in results if isinstance(result, library.Tensor)]
    if inputs and inputs[0].numel():
        memory = inputs[0].untyped_storage().data_ptr()
        seen["aliasing"] = [x.untyped_storage().data_ptr() == memory for x in tensors if x.numel()]
    if gradients and (outputs := [tensor for tensor in tensors if tensor.requires_grad]):
        weighted_sum(library, outputs).backward()
    for at, input in enumerate(inputs):
        if input.requires_grad:
            seen[f"gradient {at}"] = library.zeros_like(input) if input.grad is None else input.grad
    return {name: as_array(library, value) for name, value in seen.items()}


def assert_same(ours, theirs, compare_values, context):
    assert ours.keys() == theirs.keys(), context
    inexact = [x.real.itemsize for x in theirs.values() if x.dtype.kind in "fcV"]
    tolerance = TOLERANCES[min(inexact, default=8)]
    for name, expected in theirs.items():
        got, message = ours[name], f"{name} of {context}"
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), message
        if compare_values and expected.dtype.kind in "fcV":
            got, expected = got.astype(complex), expected.astype(complex)
            scale = np.clip(np.abs(expected[np.isfinite(expected)]).max(initial=0) / 100, 1, 100)
            if not np.allclose(got, expected, tolerance, tolerance * scale, equal_nan=True):
                np.testing.assert_allclose(
                    got, expected, tolerance, tolerance * scale, True, message
                )
        elif compare_values and not np.array_equal(got, expected):
            np.testing.assert_array_equal(got, expected, message)


def check_sample(entry, sample, mode):
    """Compare the libraries on one sample. False if it cannot be run by name in both."""
    if any(isinstance(value, torch.nn.Module) for value in sample.kwargs.values()):
        return False
    random_state = torch.get_rng_state()
    try:
        theirs = observe(torch, find(torch, entry.name), sample, mode.gradients)
    except Exception:
        return False
    ours = observe(stridewise, mode.prepare(find(stridewise, entry.name)), sample, mode.gradients)
    is_random = not torch.equal(random_state, torch.get_rng_state())
    is_free = is_random or entry.name.rpartition(".")[2].startswith(FREE_VALUES)
    assert_same(ours, theirs, not is_free, f"{entry.full_name} on {sample.summary()}")
    return True


def spread_samples(entry, dtype, requires_grad):
    torch.manual_seed(0)
    # The entry's own method inspects the call stack for each sample, which is slow.
    samples = entry.sample_inputs_func(entry, "cpu", dtype, requires_grad)
    drawn = list(itertools.islice(samples, SAMPLES_DRAWN))
    return drawn[:: -(-len(drawn) // SAMPLES_RUN) or 1]


def cases():
    for number, entry in enumerate(filter(is_implemented, op_db)):
        is_chosen = number % QUICK_STRIDE == 0 and entry.name not in SLOW_TO_COMPILE
        for name, mode in MODES.items():
            if (entry.supports_autograd or not mode.gradients) and (is_chosen or not mode.is_quick):
                reason = KNOWN_DIFFERENCES.get((entry.full_name, name))
                marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
                yield pytest.param(entry, mode, id=f"{entry.full_name}-{name}", marks=marks)


@pytest.mark.parametrize(("entry", "mode"), list(cases()))
@pytest.mark.sweep(one_in=2)
def test_matches_pytorch(entry, mode):
    compared = (
        check_sample(entry, sample, mode)
        for dtype in mode.dtypes
        if entry.supports_dtype(dtype, "cpu")
        and (dtype.is_floating_point or entry.name not in FREE_TIES)
        for sample in reversed(spread_samples(entry, dtype, mode.gradients))
    )
    if not any(compared if mode.is_quick else list(compared)):
        pytest.skip("PyTorch runs none of these samples by name on a CPU")


def test_no_operator_has_gone_missing():
    assert sum(map(is_implemented, op_db)) >= 400
