"""Time whole networks on every engine that is installed. Two of them download their weights."""

from benchmarks.harness import suite
from benchmarks.workloads.model_workloads import FURTHER_MODELS, MODELS

if __name__ == "__main__":
    suite.main("models", (*MODELS, *FURTHER_MODELS), __doc__)
