"""All that a lower layer needs of a higher one, which it may not import.

Each is assigned, by the module that is named beside it, before `import stridewise` returns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stridewise.eager.core.devices import Device
    from stridewise.eager.core.spec import Spec
    from stridewise.eager.core.tensor import Tensor
    from stridewise.eager.generated.table import Kernel, Operation
    from stridewise.eager.runtime.backends import Backend

zeros: Callable[[Spec], Tensor]  # `ops.creation.factories`, for any dense spec.
cuda_backend: Callable[[Device], Backend]  # `cuda._devices`: a new back end for a device.
vmap: Callable[[Any], Any]  # `autograd`, for batches of gradients.
compile: Callable[..., Any]  # `_compile`, for `Module.compile` and for copies of what it made.
generate: Callable[[Operation], Kernel | None]  # `_compile`, for eager mode's large operations.
is_module: Callable[[object], bool]  # `_compile`, since the compiler knows nothing of `nn`.
on_tensors: Callable[..., Any]  # `_compile`, for gradients of NumPy functions.
