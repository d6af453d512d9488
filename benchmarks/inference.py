"""Time six float32 networks beside ONNX Runtime, OpenVINO and frozen Inductor."""

from benchmarks.harness import suite
from benchmarks.harness.engines import OURS
from benchmarks.workloads.inference_workloads import INFERENCE

ENGINES = (OURS, "onnxruntime", "openvino", "frozen")

if __name__ == "__main__":
    suite.main("inference", INFERENCE, __doc__, engines=ENGINES, rounds=11)
