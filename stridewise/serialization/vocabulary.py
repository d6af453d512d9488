"""What the names in PyTorch's pickles stand for here."""

from __future__ import annotations

import _compat_pickle
import argparse
import collections
import contextlib
import importlib
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes, overrides
from stridewise.eager.core.tensor import wrap
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.hints import Device, DType, Layout, MemoryFormat, Sequence, Size, Tensor
from stridewise.eager.ops.python.placement import TypedStorage
from stridewise.eager.ops.quantized.grids import QScheme
from stridewise.eager.ops.quantized.tensor import assemble
from stridewise.eager.ops.sparse import constructors as sparse
from stridewise.nn.parameter import Parameter
from stridewise.serialization.storages import CorruptFile, counts, view_of
from stridewise.serialization.tree import plain_dtype
from stridewise.serialization.unpickling import as_key, restore_state

STORAGE_DTYPES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32",
}  # fmt: skip
PLAIN_TENSOR = "Tensor"  # The class itself would let a file allocate as much as it likes.
# Where to look for what PyTorch has in these modules, or in those inside them.
HOMES = {
    "torch._C._nn": "stridewise.nn.functional",
    "torch.distributions": "stridewise.distributions",
    "torch.nn.modules": "stridewise.nn",
    "torch.optim": "stridewise.optim",
    "torch.utils.data": "stridewise.utils.data",
}


class LoadedStorage(TypedStorage):
    """Its tensors are views of `data`, and so share one version counter."""

    def __init__(self, data: Tensor, dtype: DType) -> None:
        super().__init__(data._storage, dtype)
        self.data = data


def _tensor(
    storage: LoadedStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: bool = False,
    hooks: object = None,
    flags: dict[str, bool] | None = None,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if not (isinstance(storage, LoadedStorage) and isinstance(dtype or storage.dtype, DType)):
        raise CorruptFile("its pickle builds a tensor on something that is not a storage")
    if flags and any(dict.values(flags)):
        raise CorruptFile("it holds a lazily conjugated or negated tensor; save a clone() of it")
    tensor = view_of(storage.data, dtype or storage.dtype, shape, strides, offset)
    return tensor.requires_grad_(requires_grad)


def _tensor_of_dtype(storage: LoadedStorage, *fields: Any) -> Tensor:
    return _tensor(storage, *fields[:5], *fields[6:], dtype=fields[5])


def _quantized_tensor(
    storage: LoadedStorage, offset: int, shape: Size, strides: Size, grid: Any, *unused: object
) -> Tensor:
    if not (isinstance(storage, LoadedStorage) and storage.dtype in dtypes.QUANTIZED):
        raise CorruptFile("its pickle builds a quantized tensor on a storage of another kind")
    levels = _tensor(storage, offset, shape, strides, dtype=dtypes.QUANTIZED[storage.dtype])
    scheme, scale, zero_point, *rest = tuple.__iter__(grid)
    if scheme is not QScheme.per_tensor_affine:
        return assemble(levels, scale, zero_point, *rest)
    if type(scale) is not float or type(zero_point) is not int or abs(zero_point) > 2**31:
        raise CorruptFile("a quantized tensor has an impossible scale or zero point")
    scale = levels.new_full((), scale, dtype=dtypes.float64)
    return assemble(levels, scale, levels.new_full((), zero_point, dtype=dtypes.int64), None)


def _sparse_tensor(layout: Layout, fields: Any) -> Tensor:
    count = 2 if layout is Layout.sparse_coo else 3
    items = list(tuple.__iter__(fields))
    size, is_coalesced = counts(items[count], "a tensor's sizes"), items[-1] is True
    return sparse.assemble(layout, size, is_coalesced, *items[:count])


def _tensor_of_class(build: Any, kind: Any, fields: Any, state: object) -> Tensor:
    builders = _tensor, _tensor_of_dtype, _meta_tensor, _quantized_tensor, _sparse_tensor
    if not any(build is builder for builder in builders):
        raise CorruptFile("its pickle builds a tensor from something else")
    plain: Tensor = build(*tuple.__iter__(fields))
    if kind is PLAIN_TENSOR or (kind is Tensor and isinstance(plain, Wrapper)):
        return _with_state(plain, state)
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        raise CorruptFile("its pickle gives a tensor a class that is no kind of Tensor")
    with overrides.suspended():
        tensor = wrap(plain._storage, plain._spec, plain._offset, cls=kind)
        tensor._writes = plain._writes
        return _with_state(tensor.requires_grad_(plain.requires_grad), state)


def _meta_tensor(dtype: DType, shape: Size, strides: Size, requires_grad: bool) -> Tensor:
    return view_of(None, dtype, shape, strides).requires_grad_(requires_grad)


def _parameter(data: Tensor, requires_grad: bool, hooks: object, state: object = None) -> Tensor:
    return _with_state(Parameter(data, requires_grad), state)


def _with_state(tensor: Tensor, state: object) -> Tensor:
    if state is not None:
        kind = type(tensor) if isinstance(tensor, Wrapper) else Tensor
        restore_state(tensor, state, reserved=dir(kind))
    return tensor


def _numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    _check_numpy_data(dtype, (), data)
    return np.frombuffer(data, dtype, count=1)[0]


def _numpy_array(data: bytes, dtype: np.dtype[Any], shape: Sequence[int], order: Any) -> Any:
    _check_numpy_data(dtype, shape, data)
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _check_numpy_data(dtype: object, shape: Sequence[int], data: object) -> None:
    if not (isinstance(dtype, np.dtype) and isinstance(data, (bytes, bytearray))):
        raise CorruptFile("its pickle builds a NumPy value from something that is not bytes")
    if math.prod(counts(shape, "an array's sizes")) * dtype.itemsize != len(data):
        raise CorruptFile("the sizes of a NumPy array do not match its data")


def set_state(target: Any, state: Any) -> None:
    """Of what the tables here make. NumPy itself would believe any sizes and field offsets."""
    if type(target) in (collections.OrderedDict, argparse.Namespace):
        vars(target).update(dict.items(state))
    elif isinstance(target, np.dtype) and not target.isbuiltin:
        wanted = target
        if target.kind in "mM":
            unit, count = state[8][1][:2]
            wanted = np.dtype(f"{target.kind}8[{count:d}{bytes.decode(unit)}]")
        reduced: Any = wanted.newbyteorder(state[1]).__reduce__()
        target.__setstate__(reduced[2])  # type: ignore[attr-defined]
    elif type(target) is np.ndarray and not target.size:
        _, shape, dtype, is_fortran, data = tuple.__iter__(state)
        _check_numpy_data(dtype, shape, data)
        target.__setstate__((1, shape, dtype, is_fortran, data))
    else:
        raise CorruptFile(f"its pickle sets the state of a {type(target).__name__}")


def _keys(items: list[Any] | None = None) -> list[Any]:
    return list(map(as_key, () if items is None else list.copy(items)))


# No constructor is given bare: from `tensor.expand(10**12)`, `set` or `Size` would never return.
BUILTINS: dict[str, Any] = {
    "builtins.set": lambda items=None: set(_keys(items)),
    "builtins.frozenset": lambda items=None: frozenset(_keys(items)),
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(bytes.__bytes__(data)),
    "builtins.dict": lambda: {},
    "collections.OrderedDict": lambda pairs=None: collections.OrderedDict(_pairs(pairs)),
    "collections.Counter": lambda counted: collections.Counter(dict.copy(counted)),
    "argparse.Namespace": lambda: argparse.Namespace(),
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
}
_NUMPY_CORE: dict[str, Any] = {
    "multiarray.scalar": _numpy_scalar,
    "multiarray._reconstruct": lambda *_: np.empty(0),
    "numeric._frombuffer": _numpy_array,
}
NUMPY: dict[str, Any] = {
    **{f"numpy.{core}.{at}": _NUMPY_CORE[at] for core in ("core", "_core") for at in _NUMPY_CORE},
    "numpy.ndarray": "ndarray",
    "numpy.dtype": lambda name, *_: np.dtype(plain_dtype(name), copy=True),
}
TORCH: dict[str, Any] = {
    **{f"torch.{kind}Storage": dtypes.named(name) for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.{dtype.name}": dtype for dtype in (*dtypes.ALL, *dtypes.QUANTIZED)},
    **{f"torch.{scheme.name}": scheme for scheme in QScheme},
    **{f"torch.{order.name}": order for order in MemoryFormat},
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch.Size": lambda sizes: Size(tuple.__iter__(sizes)),
    "torch.device": Device,
    "torch.Tensor": PLAIN_TENSOR,
    "torch.serialization._get_layout": lambda name: Layout[str.removeprefix(name, "torch.")],
    "torch._tensor._rebuild_from_type_v2": _tensor_of_class,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_qtensor": _quantized_tensor,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
}


def _pairs(pairs: list[Any] | None) -> list[tuple[Any, Any]]:
    """Python 2 passes an `OrderedDict` its items."""
    return [(as_key(key), value) for key, value in map(list.copy, list.copy(pairs or []))]


def modern(module: str, name: str) -> tuple[str, str]:
    """Protocol 2 spells names as Python 2 did."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


def permitted(module: str, name: str, allowed: dict[str, Any]) -> Any:
    """What a name stands for if it is plain data or the caller has allowed it, and else None."""
    path = ".".join(modern(module, name))
    for table in (TORCH, NUMPY, allowed, BUILTINS):
        if path in table:
            return table[path]
    found = _ours(module, name, sys.modules.get)  # What has been allowed has been imported.
    return found if any(found is each for each in allowed.values()) else None


def counterpart(module: str, name: str) -> Any:
    """What stands for a name of PyTorch's, in a file that may run any code."""
    path = f"{module}.{name}"
    if path == "torch._C._VariableFunctionsClass":  # Its attributes are the top-level functions.
        return sys.modules["stridewise"]
    found = None if path in ("torch.Tensor", "torch.Size") else TORCH.get(path)
    if (found := found or _ours(module, name, _imported)) is None:
        raise pickle.UnpicklingError(f"the file needs `{path}`, which Stridewise lacks")
    return found


def _imported(module: str) -> object:
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module(module)
    return None


def _ours(module: str, name: str, find: Callable[[str], object]) -> Any:
    package, dot, rest = module.partition(".")
    if package not in ("torch", "stridewise"):
        return None
    homes = [home for theirs, home in HOMES.items() if f"{module}.".startswith(f"{theirs}.")]
    for place in (f"stridewise{dot}{rest}", *homes):
        found = find(place)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None
