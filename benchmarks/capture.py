"""What capture costs: each call, sizes that change, and compiling long graphs."""

import argparse
import functools
import itertools
import random
import tempfile

import stridewise as torch
from benchmarks.harness import processes, report
from benchmarks.harness.suite import positive
from stridewise.bench.measures import ROUNDS, duration, median_seconds, timed

F = torch.nn.functional
SMALL = 64
STEPS = (torch.add, torch.mul, torch.sub, torch.maximum, torch.minimum)


def elementwise_chain(x, operations):
    """No stretch of it is like another, so that no kernel is compiled once and used twice."""
    choose, y = random.Random(0), x
    for _ in range(operations):
        y = y.tanh() if choose.random() < 0.1 else choose.choice(STEPS)(y, x)
    return y


def chain_with_reductions(x, operations):
    choose, y = random.Random(0), x
    for _ in range(operations // 4):
        summary = choose.choice((torch.sum, torch.amax))(y, choose.randrange(2), keepdim=True)
        y = choose.choice(STEPS)(y.tanh(), summary * choose.random())
    return y


def independent_tensors(x, operations):
    choose = random.Random(0)
    return [choose.choice(STEPS)(x * choose.random(), x) for _ in range(operations // 2)]


def equal_layers(x, weights):
    for up, down in weights:
        x = x + F.silu(F.rms_norm(x, x.shape[-1:]) @ up) @ down
    return x


GRAPHS = (elementwise_chain, chain_with_reductions, independent_tensors)
RESIZED = {
    "gelu(x * 2 + 1)": lambda x: F.gelu(x * 2 + 1),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "x.sum(0)": lambda x: x.sum(0),
    "x.t().contiguous()": lambda x: x.t().contiguous(),
}


def polynomial(x, operations):
    y = x
    for _ in range(operations // 2):
        y = y * x + 0.5
    return y


def small_network():
    width, nn = SMALL // 4, torch.nn
    blocks = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(6)]
    return nn.Sequential(*[layer for block in blocks for layer in block]).requires_grad_(False)


def with_a_side_effect(calls, function, *args):
    """Its Python has to run on every call, so it stays in the replay tier."""
    next(calls)
    return function(*args)


def per_call(rounds):
    x, lines = torch.rand(SMALL), []
    jobs = {f"{count} operations": (polynomial, x, count) for count in (2, 20, 200)}
    jobs["18 layers"] = small_network(), x.view(4, -1)
    for name, (function, *args) in jobs.items():
        calls = {
            "eager": (function, *args),
            "replay": (torch.compile(with_a_side_effect), iter(int, 1), function, *args),
            "compiled": (torch.compile(function), *args),
        }
        seconds = _warm_seconds(calls, rounds)
        tier = "direct" if torch.stats(calls["compiled"][0]).direct_calls else "replay"
        ratio = f"{seconds['replay'] / seconds['eager']:.2f}"
        lines.append([name, *map(duration, seconds.values()), tier, ratio])
    header = [f"{SMALL} elements", "eager", "replay", "pure function", "its tier", "replay / eager"]
    return report.table(header, lines)


def dynamic_against_static(side, rounds):
    x, lines = torch.randn(side, side + 24), []
    for name, function in RESIZED.items():
        calls = {each: (torch.compile(function, dynamic=each), x) for each in (False, True)}
        static, dynamic = _warm_seconds(calls, rounds).values()
        lines.append([name, duration(static), duration(dynamic), f"{dynamic / static:.2f}"])
    return report.table([f"{side} x {side + 24}", "static", "dynamic", "ratio"], lines)


def first_call(graph, operations):
    x = torch.rand(32, 48)
    torch.compile(torch.neg)(x)  # Loads the compiler.
    return timed(lambda: torch.compile(graph)(x, operations))[0]


def compile_times(lengths):
    lines = []
    for graph in GRAPHS:
        seconds = [_with_empty_caches(first_call, graph, length) for length in lengths]
        growth = ", ".join(
            f"{after / before:.1f}x" for before, after in itertools.pairwise(seconds)
        )
        lines.append([graph.__name__.replace("_", " "), *map(duration, seconds), growth])
    return report.table(["first call, by operations", *map(str, lengths), "growth"], lines)


def first_call_of_layers(depth):
    x, weights = (
        torch.rand(32, 48),
        [(torch.rand(48, 96), torch.rand(96, 48)) for _ in range(depth)],
    )
    torch.compile(torch.neg)(x)
    return timed(lambda: torch.compile(equal_layers)(x, weights))[0]


def compile_times_by_depth(depths):
    columns = []
    for depth in depths:
        with tempfile.TemporaryDirectory() as folder:
            columns.append([_with_caches_in(folder, first_call_of_layers, depth) for _ in range(2)])
    names = "empty caches", "a second process"
    lines = [[name, *map(duration, seconds)] for name, seconds in zip(names, zip(*columns))]
    return report.table(["first call, by equal layers", *map(str, depths)], lines)


def _warm_seconds(calls, rounds):
    bound = {name: functools.partial(*call) for name, call in calls.items()}
    for call in [*bound.values()] * 4:
        call()
    return median_seconds(bound, rounds)


def _with_empty_caches(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        return _with_caches_in(folder, function, *arguments)


def _with_caches_in(folder, function, *arguments):
    with processes.spawned(processes.KEEP_MEMORY | processes.caches_in(folder)) as run:
        return run(function, *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=positive, default=1000, help="of the resized matrices")
    parser.add_argument("--lengths", type=positive, nargs="+", default=[200, 2000, 20000])
    parser.add_argument("--depths", type=positive, nargs="+", default=[1, 30, 120])
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    options = parser.parse_args()
    print(_with_empty_caches(per_call, options.rounds), end="\n\n", flush=True)
    print(_with_empty_caches(dynamic_against_static, options.side, options.rounds), end="\n\n")
    print(compile_times(options.lengths), end="\n\n")
    print(compile_times_by_depth(options.depths))


if __name__ == "__main__":
    main()
