"""A suite's results as Markdown tables, JSON and a chart."""

import importlib.metadata
import importlib.util
import json
import platform
import statistics

from benchmarks.bandwidth import CORES
from benchmarks.engines import ENGINES, OURS
from stridewise import __version__
from stridewise.bench.measures import duration
from stridewise.bench.workloads import FIXED
from stridewise.codegen.cpu.target import host

TOLERANCE = 1e-4
BEST_PYTORCH = "the faster of torch and torch.compile"


def save(stem, rows):
    """Write the files that start with `stem`, and return the tables."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    summary = {"machine": machine(), "speedups": speedups(rows), "faults": faults(rows)}
    stem.with_suffix(".json").write_text(json.dumps(summary | {"rows": rows}, indent=1) + "\n")
    text = "\n\n".join(_sections(rows))
    stem.with_suffix(".md").write_text(text + "\n")
    if importlib.util.find_spec("matplotlib") and _engines(rows):
        _draw(stem.with_suffix(".png"), rows)
    return text


def machine():
    installed = [name for name in ("numpy", "torch", "jax") if importlib.util.find_spec(name)]
    return {
        "processor": f"{host().cpu}, {CORES} cores, {host().vector_bits}-bit vectors",
        "python": platform.python_version(),
        "stridewise": __version__,
        **{name: importlib.metadata.version(name) for name in installed},
    }


def speedups(rows):
    """For each rival, the geometric mean of its time over ours. Fixed sizes are left out."""
    ratios = {}
    for row in rows:
        seconds = {name: result["seconds"] for name, result in row["engines"].items()}
        if row["size"] == FIXED or OURS not in seconds:
            continue
        if {"torch", "torch.compile"} <= seconds.keys():
            seconds[BEST_PYTORCH] = min(seconds["torch"], seconds["torch.compile"])
        ours = seconds.pop(OURS)
        for name, theirs in seconds.items():
            ratios.setdefault(name, []).append(theirs / ours)
    return {name: statistics.geometric_mean(each) for name, each in ratios.items()}


def faults(rows):
    """Everything that makes a time unfit to quote."""
    found = []
    for row in rows:
        problems = list(row["failures"].items())
        for name, result in row["engines"].items():
            if not result["error"] <= TOLERANCE:
                problems.append((name, f"relative error {result['error']:.1e}"))
            for kind in ("breaks", "fallbacks"):
                if result.get(kind):
                    problems.append((name, f"{result[kind]} {kind}"))
        found += [f"{_label(row)}, {name}: {problem}" for name, problem in problems]
    return found


def table(header, lines):
    """Markdown that is also aligned as plain text."""
    widths = [max(map(len, column)) for column in zip(header, *lines)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def aligned(cells):
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(aligned, [header, rule, *lines]))


def _sections(rows):
    yield "; ".join(f"{name} {value}" for name, value in machine().items())
    yield "Median time of a call (and how many times ours that is):"
    yield _by_engine(rows, _time, kernels=lambda row: row["engines"].get(OURS, {}).get("kernels"))
    if streaming := [row for row in rows if row["ceiling"]]:
        yield "GB/s of the least bytes moved, beside the best copy or triad of as many bytes:"
        yield _by_engine(
            streaming,
            lambda row, result: f"{row['least_bytes'] / result['seconds'] / 1e9:.1f}",
            ceiling=lambda row: f"{row['ceiling'] / 1e9:.1f}",
            MB=lambda row: f"{row['least_bytes'] / 1e6:.0f}",
        )
    yield "First call. Caches start empty, and the first row also loads each compiler:"
    yield _by_engine(rows, lambda row, result: duration(result["first_call"]))
    if weighed := [row for row in rows if any(map(_peak, row["engines"].values()))]:
        yield "Peak resident MB above the inputs:"
        yield _by_engine(weighed, lambda row, result: _peak(result))
    if means := speedups(rows):
        yield "Geometric mean of our compiled speed, without the fixed size:"
        yield "\n".join(f"- {ratio:.2f}x {name}" for name, ratio in means.items())
    problems = [f"- FAULT: {fault}" for fault in faults(rows)]
    yield "\n".join(problems) or f"Every result is within {TOLERANCE} of the float64 reference."


def _by_engine(rows, cell, **further_columns):
    names, lines = _engines(rows), []
    for row in rows:
        cells = [name in row["engines"] and cell(row, row["engines"][name]) for name in names]
        cells += [column(row) for column in further_columns.values()]
        lines.append([_label(row), *(str(each or "-") for each in cells)])
    return table(["workload", *names, *further_columns], lines)


def _engines(rows):
    return [name for name in ENGINES if any(name in row["engines"] for row in rows)]


def _label(row):
    return f"{row['workload']} ({row['size']})"


def _time(row, result):
    ours = row["engines"].get(OURS, result)
    ratio = [] if ours is result else [f"({result['seconds'] / ours['seconds']:.2f}x)"]
    return " ".join([*result["options"], duration(result["seconds"]), *ratio])


def _peak(result):
    return None if result.get("peak_bytes") is None else f"{result['peak_bytes'] / 1e6:.0f}"


def _draw(path, rows):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.5 * len(rows)), layout="constrained")
    axes, names = figure.subplots(), _engines(rows)
    height = 0.8 / len(names)
    for slot, name in enumerate(names):
        speeds = {
            place - 0.4 + (slot + 0.5) * height: _share_of_best_speed(row, name)
            for place, row in enumerate(rows)
            if name in row["engines"]
        }
        label = f"stridewise {name}" if ENGINES[name].package == "stridewise" else name
        axes.barh(list(speeds), list(speeds.values()), height, label=label)
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(f"speed, as a share of the fastest engine's ({machine()['processor']})")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=120)


def _share_of_best_speed(row, name):
    return (
        min(each["seconds"] for each in row["engines"].values()) / row["engines"][name]["seconds"]
    )
