"""The ways to run a workload. An engine's library is imported only in that engine's process."""

import functools
import importlib
import importlib.util

import numpy as np


class Engine:
    """A library with PyTorch's interface, run eagerly."""

    def __init__(self, package):
        self.package = package

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None

    @property
    def library(self):
        return importlib.import_module(self.package)

    def variants(self, workload):
        """The sets of options to try for a workload. The fastest one counts."""
        return [{}, *getattr(workload, "pytorch_options", ())] if self.package == "torch" else [{}]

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
    def variants(self, workload):
        # It cannot look into a fused optimizer, so that variant would only repeat eager's.
        return [options for options in super().variants(workload) if "fused" not in options]

    def wrap(self, function):
        return self.library.compile(function, dynamic=False)

    def forget(self):
        # Otherwise each call would also try the guards of the workload's other sizes.
        self.library.compiler.reset()


class Jax(Engine):
    def bind(self, workload, arrays, options):
        from benchmarks.jax_workloads import BINDERS

        wait = self.library.block_until_ready
        call = BINDERS[workload.name](*wait([self.library.numpy.array(each) for each in arrays]))

        def finished_call():
            result = call()
            # The method is some microseconds quicker than the function.
            return wait(result) if isinstance(result, (tuple, list)) else result.block_until_ready()

        return finished_call

    def to_numpy(self, result):
        return [np.array(leaf) for leaf in self.library.tree.leaves(result)]


OURS = "compiled"
ENGINES = {
    OURS: Stridewise("stridewise"),
    "eager": Engine("stridewise"),
    "torch": Engine("torch"),
    "torch.compile": Inductor("torch"),
    "jax.jit": Jax("jax"),
}
