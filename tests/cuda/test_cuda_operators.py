"""PyTorch's operator samples (OpInfo), on CUDA against our own CPU.

Each entry gets one sample in eager mode, unless `STRIDEWISE_ALL_SAMPLES` is set.
"""

import pytest

import stridewise
from tests.cuda.devices import moved

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from tests.eager import test_opinfo as opinfo  # noqa: E402

pytestmark = opinfo.pytestmark

DTYPES = (torch.float32,)
if not opinfo.QUICK:
    DTYPES += (torch.int64, torch.int8, torch.bool, torch.float16, torch.bfloat16, torch.complex64)

LEFT_OUT = {
    "to": "its samples name devices",
    "cpu": "its samples name devices",
    "svd_lowrank": "its samples are two factors of the matrix",
    "pca_lowrank": "its samples are two factors of the matrix",
    "normal.in_place": "its samples are for a method of another name",
    "nn.functional.batch_norm.without_cudnn": "it has no samples for a CPU",
    "nn.functional.silu.complex": "we have no complex silu",
    "nn.functional.triplet_margin_with_distance_loss": "its samples hold a PyTorch module",
} | dict.fromkeys(
    ("sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"),
    "samples are rebuilt from strides, so test_cuda_sparse.py compares it",
)
# A sample starts with a tensor to differentiate, which these take second.
SWAPPED = {"einsum", "where", "nn.functional.embedding", "polygamma", "special.polygamma"}


def operator_of(entry):
    operator = opinfo.find(stridewise, entry.name)
    if entry.name in SWAPPED:
        return lambda first, second, *rest, **options: operator(second, first, *rest, **options)
    return operator


def dtypes_of(entry):
    def supported(dtypes):
        return [each for each in dtypes if entry.supports_dtype(each, "cpu")]

    return supported(DTYPES) or supported([torch.int64]) or [torch.complex64]


def on(device, value):
    """An argument for a device. Factories have theirs among their keywords."""
    if isinstance(value, dict) and "device" in value:
        value = {**value, "device": device}
    return value


def observe(operator, sample, device):
    """What a caller can see. A tensor's device must be that of the inputs, or its own."""
    inputs, storages = [], {}
    args, kwargs = opinfo.rebuild(stridewise, ((sample.input, *sample.args), sample.kwargs), inputs)
    args, kwargs = moved((args, on(device, kwargs)), device, storages)
    inputs = [x for x in opinfo.leaves([args, [*kwargs.values()]]) if stridewise.is_tensor(x)]
    stridewise.manual_seed(0)
    results = opinfo.leaves(operator(*args, **kwargs))
    tensors = [each for each in results if stridewise.is_tensor(each)]
    seen = {f"result {at}": result for at, result in enumerate(results)}
    seen |= {f"input {at}": input for at, input in enumerate(inputs)}
    seen["strides"] = [step for each in tensors for step in each.stride()]
    seen["placed"] = [each.device.type == device for each in tensors if inputs]
    if outputs := [each for each in tensors if each.requires_grad]:
        sum((each.cpu() * (at + 1)).real.sum() for at, each in enumerate(outputs)).backward()
        seen |= {f"gradient {at}": x.grad for at, x in enumerate(inputs) if x.grad is not None}
    return {name: opinfo.as_array(stridewise, moved(x, "cpu")) for name, x in seen.items()}


def cases():
    for entry in filter(opinfo.is_implemented, opinfo.op_db):
        if entry.full_name not in LEFT_OUT:
            yield pytest.param(entry, False, id=entry.full_name)
            if not opinfo.QUICK:
                yield pytest.param(entry, True, id=f"{entry.full_name}-compiled")


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(("entry", "is_compiled"), list(cases()))
def test_matches_the_cpu(gpu, entry, is_compiled):
    operator, compared = operator_of(entry), 0
    is_fixed = not entry.name.rpartition(".")[2].startswith(opinfo.FREE_VALUES)
    dtypes = dtypes_of(entry)
    for dtype in dtypes[:2] if is_compiled else dtypes:
        requires_grad = entry.supports_autograd and dtype is torch.float32 and entry.name != "zero_"
        samples = opinfo.spread_samples(entry, dtype, requires_grad)
        for sample in samples[-1:] if opinfo.QUICK or is_compiled else samples:
            try:
                expected = observe(operator, sample, "cpu")
            except Exception:
                continue
            got = observe(opinfo.compiled(operator) if is_compiled else operator, sample, "cuda")
            opinfo.assert_same(got, expected, is_fixed, f"{entry.full_name} on {sample.summary()}")
            compared += 1
    assert compared, "none of these samples runs on our CPU"
