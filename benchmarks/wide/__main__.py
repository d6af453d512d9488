"""Time ordinary programs from many fields, against PyTorch's eager mode and its compiler."""

from benchmarks.harness import suite
from benchmarks.harness.engines import OURS
from benchmarks.wide import PROGRAMS

if __name__ == "__main__":
    engines = (OURS, "eager", "torch", "torch.compile")
    suite.main("wide", PROGRAMS, __doc__, engines=engines, first_call_limit=120)
