"""The ways to run a workload. An engine's library is imported only in that engine's process."""

import functools
import importlib
import importlib.util
from typing import ClassVar

import numpy as np

from benchmarks.harness import onnx_files
from benchmarks.harness.bandwidth import CORES
from stridewise.codegen.cpu.target import host


class Engine:
    """A library with PyTorch's interface, run eagerly."""

    avx2_switches: ClassVar = {}  # The environment that keeps it from any wider instructions.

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
        always = workload.options(self) if hasattr(workload, "options") else {}
        further = getattr(workload, "variants", {}).get(self.name, ())
        return [always | options for options in ({}, *further)]

    def bind(self, workload, arrays, options):
        """A call that runs the workload to completion."""
        function, tensors = workload.bind(self.library, arrays, **options)
        return functools.partial(self.in_mode(workload, self.wrap(function)), *tensors)

    def wrap(self, function):
        return function

    def in_mode(self, workload, function):
        no_grad = getattr(workload, "no_grad", False)
        return self.library.no_grad()(function) if no_grad else function

    def is_held_to_avx2(self):
        """Whether its switches took effect on the workload that was last bound."""
        return False

    def to_numpy(self, result):
        tensors = result if isinstance(result, (tuple, list)) else [result]
        return [tensor.detach().numpy() for tensor in tensors]

    def inspect(self, workload, arrays):
        """What the compiler says that it did."""
        return {}

    def observe(self, call):
        """What shows in further calls of the workload that was last bound."""
        return {}

    def forget(self):
        """Drop what was compiled for earlier workloads."""


class StridewiseEager(Engine):
    avx2_switches: ClassVar = {"STRIDEWISE_CPU_CAPABILITY": "avx2"}


class Stridewise(StridewiseEager):
    def is_held_to_avx2(self):
        return host().vector_bits == 256

    def wrap(self, function):
        self._compiled = self.library.compile(function)
        return self._compiled

    def observe(self, call):
        call()  # An entry may need one more call than the others to be confirmed.
        before = self.library.stats(self._compiled).direct_calls
        call()
        return {"is_direct": self.library.stats(self._compiled).direct_calls > before}

    def inspect(self, workload, arrays):
        function, tensors = workload.bind(self.library, arrays, **self.variants(workload)[0])
        report = self.in_mode(workload, self.library.explain(function))(*tensors)
        return {name: len(getattr(report, name)) for name in ("kernels", "breaks", "fallbacks")}


class PyTorch(Engine):
    avx2_switches: ClassVar = {
        "ATEN_CPU_CAPABILITY": "avx2",  # Inductor's intrinsics follow it.
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",  # Or the C++ compiler widens its plain loops.
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }

    def is_held_to_avx2(self):
        return self.library.backends.cpu.get_cpu_capability() == "AVX2"


class Inductor(PyTorch):
    def wrap(self, function):
        return self.library.compile(function, dynamic=False)

    def forget(self):
        # Otherwise each call would also try the guards of the workload's other sizes.
        self.library.compiler.reset()


class FrozenInductor(Inductor):
    """Weights become constants, which it may fold and pack. Only for inference."""

    def bind(self, workload, arrays, options):
        options = dict(options)
        settings = {"freezing": True, "max_autotune": options.pop("max_autotune", False)}
        function, tensors = workload.bind(self.library, arrays, **options)
        compiled = self.library.compile(function, dynamic=False, options=settings)
        return functools.partial(self.library.no_grad()(compiled), *tensors)


class OnnxRuntime(Engine):
    """It has no switch for its instructions."""

    def bind(self, workload, arrays, options):
        path, inputs = onnx_files.exported(workload, arrays)
        self.library.disable_telemetry_events()
        path = self.convert(
            onnx_files.fused(path) if options.get("fused") else path, workload, arrays
        )
        settings = self.library.SessionOptions()  # Every optimization is on already.
        settings.intra_op_num_threads = CORES
        session = self.library.InferenceSession(path, settings, ["CPUExecutionProvider"])
        return functools.partial(session.run, None, inputs)

    def convert(self, path, workload, arrays):
        return path

    def to_numpy(self, result):
        return result


class DynamicInt8(OnnxRuntime):
    def convert(self, path, workload, arrays):
        return onnx_files.quantized(path)


class StaticInt8(OnnxRuntime):
    def convert(self, path, workload, arrays):
        return onnx_files.quantized(path, workload.calibration(arrays))


class OpenVino(Engine):
    avx2_switches: ClassVar = {"ONEDNN_MAX_CPU_ISA": "AVX2"}

    def bind(self, workload, arrays, options):
        path, inputs = onnx_files.exported(workload, arrays)
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # Or it may choose bfloat16.
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": CORES,
        }
        self._model = self.library.Core().compile_model(path, "CPU", settings)
        request = self._model.create_infer_request()
        return functools.partial(request.infer, inputs, share_inputs=True, share_outputs=True)

    def to_numpy(self, result):
        return list(result.values())

    def is_held_to_avx2(self):
        """The switch does not reach MLAS, which it picks for some linear layers."""
        kernels = [
            facts["primitiveType"].astype(str)
            for facts in (each.get_rt_info() for each in self._model.get_runtime_model().get_ops())
            if facts["layerType"].astype(str) in ("Convolution", "FullyConnected")
        ]
        # A classifier's last layer is too little of the work to matter.
        return sum("avx2" not in kernel for kernel in kernels) <= 1


class NumPy(Engine):
    def to_numpy(self, result):
        return [result]


class SciPy(Engine):
    def bind(self, workload, arrays, options):
        function, arguments = workload.bind(None, arrays, **options)
        return functools.partial(function, *arguments)

    def to_numpy(self, result):
        return list(result) if isinstance(result, tuple) else [result]


class Jax(Engine):
    avx2_switches: ClassVar = {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}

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
        StridewiseEager("eager", "stridewise"),
        NumPy("numpy", "numpy"),
        SciPy("scipy", "scipy"),
        PyTorch("torch", "torch"),
        Inductor("torch.compile", "torch"),
        FrozenInductor("frozen", "torch"),
        Jax("jax.jit", "jax"),
        OnnxRuntime("onnxruntime", "onnxruntime"),
        DynamicInt8("onnxruntime.dynamic", "onnxruntime"),
        StaticInt8("onnxruntime.static", "onnxruntime"),
        OpenVino("openvino", "openvino"),
    )
}
