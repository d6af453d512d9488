"""Function transforms: each takes a function of tensors, and they nest in any order."""

from stridewise.func._forward import jvp
from stridewise.func._jacobians import hessian, jacfwd, jacrev
from stridewise.func._modules import (
    functional_call,
    replace_all_batch_norm_modules_,
    stack_module_state,
)
from stridewise.func._reverse import grad, grad_and_value, vjp
from stridewise.func._utilities import debug_unwrap, functionalize, linearize
from stridewise.func._vmap import vmap

__all__ = [
    "debug_unwrap", "functional_call", "functionalize", "grad", "grad_and_value", "hessian",
    "jacfwd", "jacrev", "jvp", "linearize", "replace_all_batch_norm_modules_",
    "stack_module_state", "vjp", "vmap",
]  # fmt: skip
__dir__ = __all__.copy  # `import stridewise.func` does not pass through `_namespace`.
