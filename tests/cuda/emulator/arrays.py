"""The stand-in's arrays. NumPy computes, but only what is listed here is allowed.

The lists are CuPy's signatures, cut down to what we use, and a test holds them to the real ones.
Where CuPy is known to differ from NumPy, the stand-in differs too, or refuses.
"""

import functools
import inspect
import operator

import ml_dtypes
import numpy as np

from stridewise.eager.runtime import capsules, dlpack
from tests.cuda.emulator import driver
from tests.cuda.emulator.machine import Fault, machine, require

BFLOAT16, BFLOAT_CODE = np.dtype(ml_dtypes.bfloat16), 4  # The latter is DLPack's.
DLPACK_CPU, DLPACK_CUDA = 1, 2

# Views only make metadata, so they work whichever device is current.
VIEWS = """
    broadcast_to(array, shape); flip(a, axis=None); moveaxis(a, source, destination)
    .swapaxes(axis1, axis2); .transpose(*axes); .view(dtype=None)
"""
# These only move elements. We rely on nothing else for bfloat16.
MOVES = """
    empty(shape, dtype=float); zeros(shape, dtype=float); empty_like(prototype, dtype=None)
    zeros_like(a, dtype=None); ascontiguousarray(a); concatenate(tup, axis=0)
    where(condition, x=None, y=None); take(a, indices, axis=None); take_along_axis(a, indices, axis)
    put_along_axis(arr, indices, values, axis); .reshape(*shape); .copy(order="C"); .fill(value)
"""
ARITHMETIC = """
    arange(start, stop=None, step=1, dtype=None); all(a); flatnonzero(a); matmul(x1, x2)
    searchsorted(a, v, side="left")
    clip(a, a_min, a_max); cumsum(a, axis=None, dtype=None); cumprod(a, axis=None, dtype=None)
    max(a, axis=None, out=None, keepdims=False); min(a, axis=None, out=None, keepdims=False)
    argmax(a, axis=None, *, keepdims=False); argmin(a, axis=None, *, keepdims=False)
    fft.fft(a, n=None, axis=-1, norm=None); fft.ifft(a, n=None, axis=-1, norm=None)
    fft.rfft(a, n=None, axis=-1, norm=None); fft.irfft(a, n=None, axis=-1, norm=None)
    .sum(axis=None, dtype=None, out=None, keepdims=False); .all(); .any()
    .prod(axis=None, dtype=None, out=None, keepdims=False)
    .max(axis=None, out=None, keepdims=False); .min(axis=None, out=None, keepdims=False)
"""
UFUNC_NAMES = """
    add subtract multiply divide true_divide floor_divide remainder negative abs absolute conjugate
    equal not_equal less less_equal greater greater_equal maximum minimum exp exp2 expm1 log log2
    log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh arctan2
    hypot sqrt floor ceil trunc isnan isinf isfinite signbit copysign nextafter bitwise_and
    bitwise_or bitwise_xor bitwise_not invert
"""
BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "mod": "remainder",
    "floordiv": "floor_divide", "and": "bitwise_and", "or": "bitwise_or",
}  # fmt: skip
OTHER_OPERATORS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "neg": "negative", "invert": "invert",
}  # fmt: skip


class ndarray:
    __array_priority__ = 100
    __array_ufunc__ = None  # So that a NumPy scalar leaves `scalar * array` to us.

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        require(memptr is not None or strides is None, "strides need a pointer")
        dtype = np.dtype(dtype)
        self.data = memptr or driver.alloc(int(np.prod(shape)) * dtype.itemsize)
        memory = self.data.mem
        start = self.data.ptr - memory.ptr if np.prod(shape) else 0
        try:
            self._values = np.ndarray(shape, dtype, np.asarray(memory), start, strides)
        except (TypeError, ValueError) as error:
            raise Fault(f"an array leaves its block, which CuPy would allow: {error}") from None

    shape, dtype, strides, ndim, size, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ["shape", "dtype", "strides", "ndim", "size", "itemsize", "nbytes", "flags"]
    )

    @property
    def device(self):
        return driver.Device(self.data.device_id)

    def _part(name):
        def get(self):
            return _wrapped(getattr(self._values, name), [self])

        return property(get, lambda self, value: copyto(get(self), value))

    real, imag = _part("real"), _part("imag")
    T, mT = _part("T"), _part("mT")

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        data, stream = (self.data.ptr if self.size else 0, False), driver.get_current_stream()
        return {**layout, "data": data, "version": 3, "stream": stream.ptr or 1}

    def __array__(self, dtype=None, copy=None):
        raise Fault("CuPy does not convert its arrays to NumPy's implicitly")

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def item(self):
        return self.get().item()

    def get(self):
        machine.work("download")
        _require_current([self])  # CuPy would copy on a stream of the current device.
        if self.size and not self.flags.c_contiguous:
            with driver.get_current_stream():  # As in CuPy, which packs the array in this block.
                pass
        return self._values.copy(order="C")

    def set(self, arr):
        machine.work("upload")
        _require_current([self])
        require(type(arr) is np.ndarray and self.flags.c_contiguous, "set() needs plain arrays")
        require((arr.shape, arr.dtype) == (self.shape, self.dtype), "set() converts nothing")
        self._values[...] = arr

    def astype(self, dtype):
        result = ndarray(self.shape, dtype)
        copyto(result, self, "unsafe")
        return result

    def argsort(self, axis=-1):
        return _call(functools.partial(np.argsort, kind="stable"), (self, axis), {})

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, ndarray) for part in key):
            return _call(_indexing(operator.getitem), (self, key), {}, moves=True)
        key += () if Ellipsis in key else (...,)  # An element is a 0-d view.
        return _wrapped(self._values[_unwrapped(key, [])], [self])

    def __setitem__(self, key, value):
        key = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(part, ndarray) for part in key):
            copyto(self[key], value, "unsafe")
        else:
            _call(_indexing(_scatter), (self, key, value), {}, moves=True)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        _require_current([self])  # CuPy would order the consumer after the current device's stream.
        device, is_bfloat = dl_device or self.__dlpack_device__(), self.dtype == BFLOAT16
        to_host = device == (DLPACK_CPU, 0)
        if to_host and copy is False:
            raise ValueError("reaching the host takes a copy")
        if not to_host and (copy or device != self.__dlpack_device__()):
            raise BufferError("CuPy copies only to the host")
        values = self.get() if to_host else self._values
        values = values.view(np.uint16) if is_bfloat else values
        capsule = values.__dlpack__(max_version=max_version, copy=to_host)
        header = capsules.header_of(capsule)
        header.device_type, header.device_index = device
        header.type_code = BFLOAT_CODE if is_bfloat else header.type_code
        return capsule

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.data.device_id


def from_dlpack(array):
    require(array.__dlpack_device__()[0] == DLPACK_CUDA, "the array is not on a GPU")
    with driver.Device(array.__dlpack_device__()[1]):
        capsule = array.__dlpack__(stream=1, max_version=(1, 0), copy=None)
    header = capsules.header_of(capsule)
    is_bfloat = header.type_code == BFLOAT_CODE
    header.device_type, header.device_index = DLPACK_CPU, 0
    header.type_code = dlpack.UNSIGNED if is_bfloat else header.type_code
    values = np.from_dlpack(dlpack._Offer(capsule))
    dtype = BFLOAT16 if is_bfloat else values.dtype
    return _foreign(values.ctypes.data, values.shape, dtype, values.strides, values)


def _foreign(address, shape, dtype, strides, owner):
    block = machine.block_at(address)
    memory = driver.UnownedMemory(block.ptr, block.size, owner)
    return ndarray(shape, dtype, driver.MemoryPointer(memory, address - block.ptr), strides)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype in (None, a.dtype) else a.astype(dtype)
    if interface := getattr(a, "__cuda_array_interface__", None):
        layout = [interface[key] for key in ("shape", "typestr", "strides")]
        if not interface["data"][0]:
            return ndarray(*layout[:2])
        array = _foreign(interface["data"][0], *layout, a)
        is_here = array.data.device_id == driver.getDevice()
        return array if is_here else _wrapped(array._values, [])
    machine.work("upload")
    return _wrapped(np.asarray(a, dtype), [])


def as_strided(x, shape=None, strides=None):
    return ndarray(shape, x.dtype, x.data, strides)


def copyto(dst, src, casting="same_kind"):
    def convert(target, source):
        source = np.asarray(source)
        kinds = {target.dtype.kind, source.dtype.kind}
        require(kinds != {BFLOAT16.kind, "c"}, "a cast between bfloat16 and a complex type")
        source = source.astype("f4") if source.dtype == BFLOAT16 else source
        if source.dtype.kind == "f" and target.dtype.kind in "iu":  # A GPU saturates.
            limits = np.iinfo(target.dtype)
            source = np.nan_to_num(source.astype("f8")).clip(limits.min, limits.max)
        np.copyto(target, source, casting)

    _call(convert, (dst, src), {}, moves=True)


def _scatter(array, key, values):
    """Of several values for one element, a GPU may keep any."""
    if machine.is_reversed and all(type(part) is np.ndarray and part.ndim for part in key):
        values = np.broadcast_to(values, array[key].shape)
        axes = tuple(range(key[0].ndim))
        key, values = tuple(map(np.flip, key)), np.flip(values, axes)
    array[key] = values


def _indexing(function):
    def run(*args):
        try:
            return function(*args)
        except IndexError as error:
            raise Fault(f"CuPy would wrap the index silently: {error}") from None

    return run


def _unwrapped(value, found):
    if isinstance(value, (tuple, list)):
        return type(value)(_unwrapped(item, found) for item in value)
    require(not isinstance(value, np.ndarray), "CuPy does not take NumPy's arrays")
    if isinstance(value, ndarray):
        found.append(value)
        return value._values
    return value


def _wrapped(result, operands):
    """A view of an operand stays one. Anything else goes to new memory, in row-major order."""
    if result is None:
        return None
    result = np.asarray(result)
    for operand in operands:
        offset = result.ctypes.data - operand.data.mem.ptr
        if 0 <= offset <= operand.data.mem.size:
            pointer = driver.MemoryPointer(operand.data.mem, offset)
            return ndarray(result.shape, result.dtype, pointer, result.strides)
    array = ndarray(result.shape, result.dtype)
    array._values[...] = result
    return array


def _require_current(operands):
    is_current = all(each.data.device_id == driver.getDevice() for each in operands)
    require(is_current, "an array is not on the current device")


def _call(function, args, kwargs, moves=False, is_view=False):
    operands = []
    args, values = _unwrapped((args, list(kwargs.values())), operands)
    if not is_view:
        machine.work("operation")
        _require_current(operands)
        require(moves or all(x.dtype != BFLOAT16 for x in operands), "arithmetic in bfloat16")
    with np.errstate(all="ignore"):
        return _wrapped(function(*args, **dict(zip(kwargs, values))), operands)


class ufunc:
    def __init__(self, name):
        self.name = name

    def __call__(self, *args, out=None, casting="same_kind"):
        if self.name in ("floor_divide", "remainder"):
            require(args[0].dtype.kind == "i", f"CuPy's {self.name} differs for floats")
        options = {"casting": casting} if out is None else {"casting": casting, "out": out}
        result = _call(getattr(np, self.name), args, options, moves=self.name == "not_equal")
        return result if out is None else out

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        require(self.name in ("add", "multiply"), f"CuPy's {self.name} cannot reduce")
        return _call(getattr(np, self.name).reduce, (array, axis, dtype, out, keepdims), {})


def _declared(name, parameters, **kind):
    is_method = name.startswith(".")
    signature = inspect.signature(eval(f"lambda {'self, ' * is_method}{parameters}: None"))
    function = operator.attrgetter(f"ndarray{name}" if is_method else name)(np)
    function = _indexing(function) if name.startswith(("take", "put")) else function
    takes_array = next(iter(signature.parameters)) not in ("shape", "start", "tup")

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        require(not takes_array or isinstance(args[0], ndarray), f"{name} needs a CuPy array")
        require(name != "matmul" or args[0].dtype.kind in "fc", "cuBLAS has no integers")
        result = _call(function, args, kwargs, **kind)
        # CuPy's `where` has no loop for bfloat16.
        return result.astype("f4") if name == "where" and result.dtype == BFLOAT16 else result

    call.__signature__ = signature
    return call


UFUNCS = {name: ufunc(name) for name in UFUNC_NAMES.split()}
FUNCTIONS = driver.by_name(asarray, copyto, np.broadcast_shapes, np.promote_types)
for _text, _kind in ((VIEWS, {"is_view": True}), (MOVES, {"moves": True}), (ARITHMETIC, {})):
    for _entry in _text.replace("\n", ";").split(";"):
        _name, _, _parameters = _entry.strip().removesuffix(")").partition("(")
        if _name.startswith("."):
            setattr(ndarray, _name[1:], _declared(_name, _parameters, **_kind))
        elif _name:
            FUNCTIONS[_name] = _declared(_name, _parameters, **_kind)


def _add_operator(symbol, name):
    function = UFUNCS[name]
    setattr(ndarray, f"__{symbol}__", lambda *operands: function(*operands))
    if symbol in BINARY:
        setattr(ndarray, f"__r{symbol}__", lambda self, other: function(other, self))
        setattr(ndarray, f"__i{symbol}__", lambda self, other: function(self, other, out=self))


for _symbol, _name in (BINARY | OTHER_OPERATORS).items():
    _add_operator(_symbol, _name)
