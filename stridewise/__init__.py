"""Stridewise: PyTorch-style tensors, and a compiler that fuses them into native code.

The names here and in the documented namespaces are public. The subpackages `eager`, `ir`,
`passes`, `codegen`, `capture`, `bench` and `cli` are internal.
"""

# `name as name` tells editors and type checkers that an imported name is public.

from math import e as e, inf as inf, nan as nan, pi as pi
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stridewise import (
    _moved,
    _namespace,
    _pickling as _pickling,
    accelerator as accelerator,
    amp as amp,
    autograd as autograd,
    backends as backends,
    compiler as compiler,
    cpu as cpu,
    cuda as cuda,
    fft as fft,
    jit as jit,
    library as library,
    linalg as linalg,
    nn as nn,
    ops as ops,
    optim as optim,
    overrides as overrides,
    profiler as profiler,
    random as random,
    serialization as serialization,
    sparse as sparse,
    special as special,
    storage as storage,
    testing as testing,
    utils as utils,
    version as version,
    xpu as xpu,
)
from stridewise._compile import compile as compile, explain as explain, stats as stats
from stridewise._higher_order_ops import cond as cond, while_loop as while_loop
from stridewise._stand_in import install_as_torch as install_as_torch
from stridewise.amp.autocast_mode import autocast as autocast
from stridewise.amp.grad_scaler import GradScaler as GradScaler
from stridewise.amp.switches import *
from stridewise.backends._modules import get_device_module as get_device_module
from stridewise.bench.comparison import benchmark as benchmark
from stridewise.eager.autograd.anomaly import (
    is_anomaly_check_nan_enabled as is_anomaly_check_nan_enabled,
    is_anomaly_enabled as is_anomaly_enabled,
    set_anomaly_enabled as set_anomaly_enabled,
)
from stridewise.eager.autograd.modes import *
from stridewise.eager.core import devices as _devices, dtypes as _dtypes, layout as _layout
from stridewise.eager.core.dtypes import *
from stridewise.eager.core.spec import Size as Size
from stridewise.eager.core.tensor import Tensor as Tensor
from stridewise.eager.cuda.memory import OutOfMemoryError as OutOfMemoryError
from stridewise.eager.functions import *
from stridewise.eager.generated.table import use_generated_kernels as use_generated_kernels
from stridewise.eager.ops.creation.legacy import *
from stridewise.eager.ops.python.symbolic import (
    SymBool as SymBool,
    SymFloat as SymFloat,
    SymInt as SymInt,
)
from stridewise.eager.ops.quantized import grids as _grids
from stridewise.eager.runtime.generator import (
    Generator as Generator,
    default_generator as default_generator,
)
from stridewise.eager.runtime.threads import (
    get_num_threads as get_num_threads,
    set_num_threads as set_num_threads,
)
from stridewise.nn.functional.toplevel import *
from stridewise.random import (
    get_rng_state as get_rng_state,
    initial_seed as initial_seed,
    manual_seed as manual_seed,
    seed as seed,
    set_rng_state as set_rng_state,
)
from stridewise.serialization import load as load, save as save
from stridewise.storage import *
from stridewise.version import __version__ as __version__

if _TYPE_CHECKING:  # `_namespace` imports these when they are first named.
    from stridewise import (
        distributed as distributed,
        distributions as distributions,
        export as export,
        func as func,
        hub as hub,
        multiprocessing as multiprocessing,
        quantization as quantization,
        signal as signal,
    )
    from stridewise.func import vmap as vmap

device = _devices.Device
dtype = _dtypes.DType
layout = _layout.Layout
memory_format = _layout.MemoryFormat
qscheme = _grids.QScheme

bool = _dtypes.bool_
short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128

has_lapack = has_spectral = True
has_mkl = has_openmp = False

newaxis = None
strided = layout.strided
sparse_coo, sparse_csr, sparse_csc = layout.sparse_coo, layout.sparse_csr, layout.sparse_csc
sparse_bsr, sparse_bsc = layout.sparse_bsr, layout.sparse_bsc
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d
per_tensor_affine = qscheme.per_tensor_affine
per_tensor_symmetric = qscheme.per_tensor_symmetric
per_channel_affine = qscheme.per_channel_affine
per_channel_symmetric = qscheme.per_channel_symmetric
per_channel_affine_float_qparams = qscheme.per_channel_affine_float_qparams

_namespace.install(globals())
_moved.install()
