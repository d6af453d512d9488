import enum

import numpy as np
import pytest

import stridewise
from tests.eager.scenarios import as_in_pytorch, assert_as_in_pytorch, outcome


class Colour(enum.IntEnum):
    RED = 3


PYTHON_DATA = [
    1, 2.5, True, 1j, [], [[], []], [1, 2.5], [True, 2], [1, 2j], ((1, 2), [3, 4]), range(3),
    [range(2), range(2)], [Colour.RED], 2**62 + 1, [0.1, 2**62 + 1], [1e40], [0.7, 1.7], [-1],
    [300], [2**63], [2**70, 1.0], [float("nan")], [[1, 2], [3]], [[1], 2], [1, [2]], None, [None],
    "text", {1: 2}, {1},
]  # fmt: skip
DATA = [
    *PYTHON_DATA, np.float64(1.5), np.float32(1.5), np.int8(3), np.bool_(True),
    [np.float64(1), 2], [np.float16(1), 2], [np.float16(1), 2.0], [np.int32(1), np.int8(2)],
    np.arange(4.0), np.array(2), [np.ones(2, "int32"), np.ones(2, "int32")], [np.ones(2), [1, 2]],
    [np.ones(2), np.ones(3)], [[np.ones((2, 1), "float32")]], np.array(["1"]), np.array([None]),
]  # fmt: skip


@pytest.mark.parametrize("dtype", [None, "float32", "float64", "int64", "uint8", "bool"])
def test_tensor_of_any_data(dtype):
    def scenario(lib):
        made = {
            repr(data): outcome(lib.tensor, data, dtype=dtype and getattr(lib, dtype))
            for data in (DATA if dtype in (None, "float32", "float64") else PYTHON_DATA)
        }
        # Which exception refuses bad data depends on the dtype in PyTorch.
        return {key: "refused" if dtype and type(x) is str else x for key, x in made.items()}

    assert_as_in_pytorch(scenario)


@as_in_pytorch
def test_tensor_of_tensors(lib):
    x = lib.tensor([1.0, 2.0], dtype=lib.float64, requires_grad=True)
    nested = [[x[0], 3], [lib.tensor([1]), lib.tensor([2])], [x, x], [[x[0]], [x[1]]], x]
    return [outcome(lib.tensor, data) for data in nested], x.new_tensor([[1, 2]])


@as_in_pytorch
def test_tensor_keeps_an_arrays_order(lib):
    array = np.zeros((2, 3, 4))
    return [lib.tensor(each).stride() for each in (array.T, array[:, ::2], array.swapaxes(0, 1))]


def test_bad_data_is_refused_by_name():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(ValueError, match="at most 64 dimensions"):
        stridewise.tensor(cycle)
    with pytest.raises(TypeError, match="not str"):
        stridewise.tensor(["1", "2"], dtype=stridewise.float32)


@as_in_pytorch
def test_what_shares_memory(lib):
    array, x = np.zeros(2, "float32"), lib.ones(2, requires_grad=True)
    made = [lib.tensor(array), lib.as_tensor(array), lib.as_tensor(array, dtype=lib.float64)]
    made += [lib.asarray(array), lib.asarray(array, copy=True), lib.from_numpy(array)]
    made += [lib.Tensor(array), lib.frombuffer(array, dtype=lib.float32, offset=4)]
    array += 1
    refused = outcome(lib.asarray, array, dtype=lib.int32, copy=False)
    return made, refused, lib.as_tensor(x) is x, lib.as_tensor(x, dtype=lib.float64)


@as_in_pytorch
def test_legacy_constructors(lib):
    x = lib.LongTensor([[1, 2]])
    shapes = [
        lib.Tensor(),
        lib.Tensor(2, 3),
        lib.IntTensor(4),
        lib.Tensor(x.shape),
        x.new(),
        x.new(5),
    ]
    return (
        [(tuple(each.shape), str(each.dtype)) for each in shapes],
        [x, lib.Tensor([1, 2]), lib.Tensor((1, 2)), lib.ByteTensor([1]), x.new([3]), lib.Tensor(x)],
        [isinstance(x, kind) for kind in (lib.LongTensor, lib.FloatTensor, lib.Tensor)],
        [x.type(), x.type(lib.FloatTensor), x.type("torch.DoubleTensor"), x.type(lib.bool)],
        [outcome(lib.Tensor, 1.5), outcome(lib.FloatTensor, x), outcome(x.type, "nothing")],
    )


@as_in_pytorch
def test_small_facts(lib):
    x = lib.arange(6).view(2, 3)
    storage = x[1:].t().storage()
    storage[0] = 9
    return (
        (x.nbytes, x.itemsize, x.nelement(), x.ndimension(), x.get_device(), reversed(x)),
        (x.is_cuda, x.is_xpu, x.is_sparse, outcome(x.values), lib.is_tensor(x), lib.is_tensor(1)),
        (
            len(storage),
            storage.nbytes(),
            storage[5],
            list(storage),
            outcome(storage.__getitem__, 6),
        ),
        (lib.pi, lib.e, lib.inf, x[lib.newaxis]),
    )


@as_in_pytorch
def test_default_device(lib):
    with lib.device("meta"):
        inside = lib.ones(2), lib.tensor([1]), lib.ones(1, device="cpu"), lib.as_tensor([1.0])
    lib.set_default_device("meta")
    try:
        later = lib.zeros(1), str(lib.get_default_device())
    finally:
        lib.set_default_device(None)
    return inside, later, lib.ones(1), str(lib.device("cuda", 1)), outcome(lib.device, "cuda:0", 1)


def test_there_is_no_gpu():
    assert not stridewise.cuda.is_available() and not stridewise.backends.mps.is_available()
    assert stridewise.accelerator.current_accelerator() is None
    for ask in (stridewise.ones(1).cuda, lambda: stridewise.ones(1, device="cuda:0")):
        with pytest.raises(RuntimeError, match="no backend for 'cuda'"):
            ask()


def test_the_namespace_is_deliberate():
    names = {}
    exec("from stridewise import *", names)
    assert {"tensor", "nn", "pi"} <= names.keys() and not {"eager", "_dtypes"} & names.keys()
    assert "eager" not in dir(stridewise)
    with pytest.raises(AttributeError, match="lacks this name"):
        _ = stridewise.cudnn_convolution


@as_in_pytorch
def test_factories_make_the_dtype_of_out(lib):
    def out(dtype):
        return lib.empty(0, dtype=dtype)

    draws = lib.rand(50, out=out(lib.float64))
    return [
        lib.zeros(2, out=out(lib.int64)),
        lib.eye(2, out=out(lib.bool)),
        lib.full((2,), 0.1, out=out(lib.float64)),
        lib.arange(0, 0.35, 0.125, out=out(lib.float64)),
        lib.linspace(0, 0.1, 2, out=out(lib.float64)),
        lib.linspace(0, 9, 3, out=out(lib.int32)),
        lib.randperm(1, out=out(lib.uint8)),
        bool((draws != draws.float()).any()),
        outcome(lib.ones, 2, dtype=lib.float32, out=out(lib.float64)),
    ]
