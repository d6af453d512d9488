"""Time pieces of a training step on every engine that is installed, and find their peak memory."""

from benchmarks import suite
from benchmarks.training_workloads import TRAINING

if __name__ == "__main__":
    suite.main("training", TRAINING, __doc__, peak_memory=True)
