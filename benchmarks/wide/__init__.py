"""The wide suite: ordinary programs, by field, as their users would write them in PyTorch."""

from benchmarks.wide import graphics, graphs, sequences, signals, simulation, statistics
from benchmarks.wide.program import Program

PROGRAMS = tuple(
    each
    for field in (graphics, statistics, graphs, signals, simulation, sequences)
    for each in vars(field).values()
    if isinstance(each, Program)
)
