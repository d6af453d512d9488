"""Time whole networks on every engine that is installed. Two of them download their weights."""

from benchmarks import suite
from benchmarks.model_workloads import MODELS

if __name__ == "__main__":
    suite.main("models", MODELS, __doc__)
