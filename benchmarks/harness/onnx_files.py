"""A workload as an ONNX file, for the engines that need one. Files stay in the run's cache."""

import hashlib
import inspect
import os
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

OPSET = 20  # The last that the tracing exporter writes, and the first with GELU.


def exported(workload, arrays):
    """The file, and its inputs by name."""
    import torch

    _, arguments, _ = workload.split(arrays)
    inputs = _named(arguments)

    def export(path):
        network, tensors = workload.bind(torch, arrays)
        spelled_out = mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention)
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), spelled_out:
            options = {"input_names": list(inputs), "opset_version": OPSET, "dynamo": False}
            torch.onnx.export(network, tuple(tensors), path, **options)

    folder = Path(tempfile.gettempdir())
    return _kept(folder / f"{workload.name}-{_digest(workload, arrays)}.onnx", export), inputs


def _attention(query, key, value, mask):
    """In the form that the engines' optimizers look for, which the exporter's own is not."""
    scores = query @ key.transpose(-1, -2) / int(query.size(-1)) ** 0.5 + mask
    return scores.softmax(-1) @ value


def fused(source):
    """After ONNX Runtime's offline optimizer for transformers."""
    import onnx
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
    from onnxruntime.transformers.optimizer import optimize_model

    def optimize(path):
        optimized = optimize_model(str(source), "bert", opt_level=0)
        optimized.topological_sort()
        optimized.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        # Calibration needs types, which ONNX itself cannot infer for the fused operators.
        onnx.save(SymbolicShapeInference.infer_shapes(optimized.model), path)

    return _kept(source.with_stem(f"{source.stem}-fused"), optimize)


def quantized(source, calibration=None):
    """With int8 weights, scaled by channel. Activations are scaled as they come, unless calibrated.

    Calibrating every operator makes a convolutional network fastest, but ruins a transformer.
    """
    import onnx
    from onnxruntime import quantization

    def quantize(path):
        model = onnx.load(source)
        is_convolutional = any(node.op_type == "Conv" for node in model.graph.node)
        settings = {"per_channel": True, "extra_options": {"MatMulConstBOnly": True}}
        if calibration is None:
            return quantization.quantize_dynamic(model, path, **settings)
        if not is_convolutional:
            settings["op_types_to_quantize"] = ["MatMul", "Attention"]
            settings["quant_format"] = quantization.QuantFormat.QOperator
        batches = map(_named, calibration)
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        unsigned = quantization.QuantType.QUInt8  # What x86's dot products take.
        return quantization.quantize_static(
            model, path, reader, activation_type=unsigned, **settings
        )

    kind = "dynamic" if calibration is None else "static"
    return _kept(source.with_stem(f"{source.stem}-{kind}"), quantize)


def _named(arguments):
    return {f"input{index}": array for index, array in enumerate(arguments)}


def _kept(path, write):
    if not path.exists():
        unfinished = path.with_stem(f"{path.stem}-{os.getpid()}")
        write(unfinished)
        unfinished.replace(path)
    return path


def _digest(workload, arrays):
    """It changes with the weights, with the networks' source, and with this file."""
    sources = sorted(Path(inspect.getfile(workload.network)).parent.glob("*networks.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)]))
    for array in arrays:
        digest.update(array)
    return digest.hexdigest()[:16]
