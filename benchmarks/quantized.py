"""Time int8 MiniLM and ResNet-50, with their published weights, beside ONNX Runtime's int8."""

from benchmarks.harness import suite
from benchmarks.harness.engines import OURS
from benchmarks.workloads.quantized_workloads import QUANTIZED

ENGINES = (OURS, "onnxruntime.dynamic", "onnxruntime.static")

if __name__ == "__main__":
    suite.main("quantized", QUANTIZED, __doc__, engines=ENGINES, rounds=11)
