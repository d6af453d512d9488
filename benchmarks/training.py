"""Time pieces of a training step on every engine that is installed, and find their peak memory."""

from benchmarks.harness import suite
from benchmarks.workloads.training_workloads import TRAINING

if __name__ == "__main__":
    suite.main("training", TRAINING, __doc__, peak_memory=True)
