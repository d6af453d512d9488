"""Stridewise: PyTorch-style tensors, and a compiler that fuses them into native code.

The names here and in the documented namespaces are public. The subpackages `eager`, `ir`,
`passes`, `codegen` and `capture` are internal.
"""

from math import e, inf, nan, pi

from stridewise import (
    _namespace,
    _pickling,
    accelerator,
    amp,
    autograd,
    backends,
    cpu,
    cuda,
    distributed,
    fft,
    jit,
    library,
    linalg,
    nn,
    ops,
    optim,
    overrides,
    profiler,
    random,
    serialization,
    special,
    testing,
    utils,
    version,
    xpu,
)
from stridewise._compile import compile, explain
from stridewise._version import __version__ as __version__
from stridewise.amp.autocast_mode import autocast, get_autocast_dtype, is_autocast_enabled
from stridewise.bench.comparison import benchmark
from stridewise.eager import dtypes as _dtypes
from stridewise.eager import layout as _layout
from stridewise.eager.autograd.anomaly import is_anomaly_enabled
from stridewise.eager.autograd.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from stridewise.eager.devices import Device as device
from stridewise.eager.dtypes import DType as dtype
from stridewise.eager.dtypes import (
    bfloat16,
    can_cast,
    complex64,
    complex128,
    finfo,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)
from stridewise.eager.functions import *
from stridewise.eager.generator import Generator, default_generator
from stridewise.eager.layout import Layout as layout
from stridewise.eager.layout import MemoryFormat as memory_format
from stridewise.eager.ops.legacy import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from stridewise.eager.spec import Size
from stridewise.eager.tensor import Tensor
from stridewise.eager.threads import get_num_threads, set_num_threads
from stridewise.nn.functional import (
    adaptive_avg_pool1d,
    avg_pool1d,
    bilinear,
    celu,
    celu_,
    channel_shuffle,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cosine_similarity,
    hardshrink,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    pairwise_distance,
    pdist,
    pixel_shuffle,
    pixel_unshuffle,
    prelu,
    relu_,
    rms_norm,
    rrelu,
    rrelu_,
    selu,
    selu_,
    threshold,
    threshold_,
)
from stridewise.nn.functional.toplevel import (
    batch_norm,
    dropout,
    group_norm,
    instance_norm,
    layer_norm,
    native_layer_norm,
)
from stridewise.random import get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from stridewise.serialization import load, save

bool = _dtypes.bool_
short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128

newaxis = None
strided = _layout.Layout.strided
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d

_namespace.install(globals())
