"""A workload as an ONNX file, for the engines that need one. Files stay in the run's cache."""

import hashlib
import inspect
import os
import tempfile
import warnings
from pathlib import Path

OPSET = 20  # The last that the tracing exporter writes, and the first with GELU.


def exported(workload, arrays):
    """The file, and its inputs by name."""
    import torch

    _, arguments, _ = workload.split(arrays)
    inputs = {f"input{index}": array for index, array in enumerate(arguments)}

    def export(path):
        network, tensors = workload.bind(torch, arrays)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            options = {"input_names": list(inputs), "opset_version": OPSET, "dynamo": False}
            torch.onnx.export(network, tuple(tensors), path, **options)

    folder = Path(tempfile.gettempdir())
    return _kept(folder / f"{workload.name}-{_digest(workload, arrays)}.onnx", export), inputs


def fused(source):
    """After ONNX Runtime's offline optimizer for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    def optimize(path):
        optimize_model(str(source), "bert").save_model_to_file(str(path))

    return _kept(source.with_stem(f"{source.stem}-fused"), optimize)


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
