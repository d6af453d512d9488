"""The ways to run a workload. An engine's library is imported only in that engine's process."""

import functools
import importlib
import importlib.util

import numpy as np


class Engine:
    """A library with PyTorch's interface, run eagerly."""

    def __init__(self, name, package):
        self.name, self.package = name, package

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None

    @property
    def library(self):
        return importlib.import_module(self.package)

    def variants(self, workload):
        """The sets of options to try for a workload. The fastest one counts."""
        return [{}, *getattr(workload, "variants", {}).get(self.name, ())]

    def bind(self, workload, arrays, options):
        """A call that runs the workload to completion."""
        function, tensors = workload.bind(self.library, arrays, **options)
        return functools.partial(self.wrap(function), *tensors)

    def wrap(self, function):
        return function

    def to_numpy(self, result):
        tensors = result if isinstance(result, (tuple, list)) else [result]
        return [tensor.detach().numpy() for tensor in tensors]

    def inspect(self, workload, arrays):
        """What the compiler says that it did."""
        return {}

    def forget(self):
        """Drop what was compiled for earlier workloads."""


class Stridewise(Engine):
    def wrap(self, function):
        return self.library.compile(function)

    def inspect(self, workload, arrays):
        function, tensors = workload.bind(self.library, arrays)
        report = self.library.explain(function)(*tensors)
        return {name: len(getattr(report, name)) for name in ("kernels", "breaks", "fallbacks")}


class Inductor(Engine):
    def wrap(self, function):
        return self.library.compile(function, dynamic=False)

    def forget(self):
        # Otherwise each call would also try the guards of the workload's other sizes.
        self.library.compiler.reset()


class FrozenInductor(Inductor):
    """Weights become constants, which it may fold and pack. Only for inference."""

    def wrap(self, function):
        compiled = self.library.compile(function, dynamic=False, options={"freezing": True})
        return self.library.no_grad()(compiled)


class NumPy(Engine):
    def to_numpy(self, result):
        return [result]


class Jax(Engine):
    def bind(self, workload, arrays, options):
        from benchmarks.workloads import jax_models, jax_workloads

        wait = self.library.block_until_ready
        if workload.name in jax_models.BINDERS:
            call, self._as_in_pytorch = jax_models.bind(workload, arrays, **options)
        else:
            inputs = wait([self.library.numpy.array(each) for each in arrays])
            call, self._as_in_pytorch = jax_workloads.BINDERS[workload.name](*inputs), None

        def finished_call():
            result = call()
            # The method is some microseconds quicker than the function.
            return wait(result) if isinstance(result, (tuple, list)) else result.block_until_ready()

        return finished_call

    def to_numpy(self, result):
        result = self._as_in_pytorch(result) if self._as_in_pytorch else result
        return [np.array(leaf) for leaf in self.library.tree.leaves(result)]


OURS = "compiled"
USUAL_ENGINES = (OURS, "eager", "torch", "torch.compile", "jax.jit")
ENGINES = {
    engine.name: engine
    for engine in (
        Stridewise(OURS, "stridewise"),
        Engine("eager", "stridewise"),
        NumPy("numpy", "numpy"),
        Engine("torch", "torch"),
        Inductor("torch.compile", "torch"),
        FrozenInductor("frozen", "torch"),
        Jax("jax.jit", "jax"),
    )
}
