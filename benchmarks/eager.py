"""What eager mode costs: small operations against PyTorch's, large ones against plain NumPy.

With --suites, it is timed against PyTorch's eager mode on whole suites instead.
"""

import argparse
import functools
import sys

import numpy as np

import stridewise
import stridewise.nn.functional as F
from benchmarks.harness import processes, report, suite
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.suite import positive
from benchmarks.wide import PROGRAMS
from benchmarks.workloads.model_workloads import FURTHER_MODELS, MODELS
from stridewise.bench.measures import ROUNDS, duration, median_seconds, relative_error
from stridewise.bench.workloads import KERNELS, Random

SMALL_SIDE = 8
SUITES = {"kernels": KERNELS, "models": (*MODELS, *FURTHER_MODELS), "wide": PROGRAMS}


def numpy_softmax(a, b):
    out = a - a.max(-1, keepdims=True)
    np.exp(out, out=out)
    out /= out.sum(-1, keepdims=True)
    return out


def numpy_softplus(a, b):
    return np.maximum(a, 0) + np.log1p(np.exp(-np.abs(a)))


def numpy_max_pool(a, b):
    even = len(a) // 2 * 2
    rows = np.maximum(a[0:even:2], a[1:even:2])
    return np.maximum(rows[:, 0:even:2], rows[:, 1:even:2])


def forward_and_backward(a, b):
    leaf = a.detach().requires_grad_()
    (leaf * b).sum().backward()
    return leaf.grad


SMALL = {
    "a + b": lambda a, b: a + b,
    "a * 2": lambda a, b: a * 2,
    "a.add_(b)": lambda a, b: a.add_(b),
    "a.exp()": lambda a, b: a.exp(),
    "a.sum()": lambda a, b: a.sum(),
    "a @ b": lambda a, b: a @ b,
    "a.view(-1)": lambda a, b: a.view(-1),
    "a[1:, 0]": lambda a, b: a[1:, 0],
    "a.softmax(-1)": lambda a, b: a.softmax(-1),
    "forward and backward": forward_and_backward,
}

# The tensor code, and the same written for NumPy.
LARGE = {
    "a + b": (lambda a, b: a + b, np.add),
    "a * b + a": (lambda a, b: a * b + a,) * 2,
    "a.exp()": (lambda a, b: a.exp(), lambda a, b: np.exp(a)),
    "a.relu()": (lambda a, b: a.relu(), lambda a, b: np.maximum(a, 0)),
    "a.sum(0)": (lambda a, b: a.sum(0),) * 2,
    "a.sum(1)": (lambda a, b: a.sum(1),) * 2,
    "a.t().contiguous()": (lambda a, b: a.t().contiguous(), lambda a, b: a.T.copy()),
    "a.softmax(-1)": (lambda a, b: a.softmax(-1), numpy_softmax),
    "a @ b": (lambda a, b: a @ b, np.matmul),
    "a @ b[0]": (lambda a, b: a @ b[0],) * 2,
    "a[b[0].argsort()]": (lambda a, b: a[b[0].argsort()],) * 2,
    "a.addcmul(a, b)": (lambda a, b: a.addcmul(a, b), lambda a, b: a + a * b),
    "softplus(a)": (lambda a, b: F.softplus(a), numpy_softplus),
    "max_pool2d(a, 2)": (lambda a, b: F.max_pool2d(a[None], 2)[0], numpy_max_pool),
    "linspace(0, 1, a.numel())": (
        lambda a, b: stridewise.linspace(0, 1, a.numel()),
        lambda a, b: np.linspace(0, 1, a.size, dtype=np.float32),
    ),
}


def compare(ours, theirs, convert, side, rounds):
    """The cells of one row. `convert` makes the rival's operand from an array."""
    arrays = Random().normal(2, side, side)
    calls = {
        "ours": functools.partial(ours, *map(stridewise.tensor, arrays)),
        "theirs": functools.partial(theirs, *map(convert, arrays)),
    }
    error = relative_error(calls["ours"]().numpy(), np.asarray(calls["theirs"]()))
    if not error <= report.TOLERANCE:
        raise AssertionError(f"the results differ by {error:.1e}")
    seconds = median_seconds(calls, rounds)
    return [*map(duration, seconds.values()), f"{seconds['ours'] / seconds['theirs']:.2f}"]


def tables(side, rounds):
    pairs = {name: (function, function) for name, function in SMALL.items()}
    contests = [("NumPy", np.array, LARGE, side)]
    if ENGINES["torch"].is_installed:
        contests.insert(0, ("PyTorch", ENGINES["torch"].library.tensor, pairs, SMALL_SIDE))
    return "\n\n".join(
        report.table(
            [f"float32, {n} x {n}", "stridewise", rival, "ratio"],
            [[name, *compare(*pair, convert, n, rounds)] for name, pair in operations.items()],
        )
        for rival, convert, operations, n in contests
    )


def against_pytorch(names, arguments):
    """The lines to print for some suites, and what makes any of their times unfit to quote."""
    lines, means, faults = [], [], []
    for name in names:
        rows = suite.measure(SUITES[name], ["--engines", "eager", "torch", *arguments])
        ratios = report.eager_speeds(rows)
        lines += [[label, name, f"{ratio:.2f}x"] for label, ratio in ratios.items()]
        means += [f"- {name}: {report.eager_summary(ratios)}"] if ratios else []
        faults += [f"- FAULT: {fault}" for fault in report.faults(rows)]
    return [report.table(["workload", "suite", "our speed"], lines), "", *means, *faults], faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=positive, default=2000, help="of the large matrices")
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    parser.add_argument("--suites", nargs="*", choices=SUITES, help="with no name, all of them")
    options = parser.parse_args()
    if options.suites is not None:
        lines, faults = against_pytorch(options.suites or SUITES, [f"--rounds={options.rounds}"])
        print(*lines, sep="\n")
        sys.exit(bool(faults))
    with processes.spawned(processes.KEEP_MEMORY) as run:
        print(run(tables, options.side, options.rounds))


if __name__ == "__main__":
    main()
