"""A suite's results as Markdown tables, JSON and a chart."""

import importlib.metadata
import importlib.util
import json
import platform
import statistics

from benchmarks.harness.bandwidth import CORES
from benchmarks.harness.engines import ENGINES, OURS
from stridewise import __version__
from stridewise.bench.measures import duration
from stridewise.bench.workloads import FIXED
from stridewise.codegen.cpu.target import host

TOLERANCE = 1e-4
BEST_PEER = "the fastest peer"
BEST_HELD_PEER = "the fastest peer that was held to AVX2"
PACKAGES = ("numpy", "scipy", "torch", "jax", "onnxruntime", "openvino")


def save(stem, rows):
    """Write the files that start with `stem`, and return the tables."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    summary = {"machine": machine(), "speedups": speedups(rows), "faults": faults(rows)}
    stem.with_suffix(".json").write_text(json.dumps(summary | {"rows": rows}, indent=1) + "\n")
    text = "\n\n".join(_sections(rows))
    stem.with_suffix(".md").write_text(text + "\n")
    ratios = {_label(row): peers for row in rows if (peers := _peer_ratios(row))}
    if ratios and importlib.util.find_spec("matplotlib"):
        from benchmarks.harness import chart

        chart.draw(stem.with_suffix(".png"), ratios, summary["machine"]["processor"])
    return text


def machine():
    installed = [name for name in PACKAGES if importlib.util.find_spec(name)]
    return {
        "processor": f"{host().cpu}, {CORES} cores, {host().vector_bits}-bit vectors",
        "python": platform.python_version(),
        "stridewise": __version__,
        **{name: importlib.metadata.version(name) for name in installed},
    }


def speedups(rows, summarise=statistics.geometric_mean):
    """For each rival, the geometric mean of its time over ours. Fixed sizes are left out."""
    ratios = {}
    for row in rows:
        if row["size"] == FIXED:
            continue
        for name, ratio in (_ratios(row) | _best_ratios(row)).items():
            ratios.setdefault(name, []).append(ratio)
    return {name: summarise(each) for name, each in ratios.items()}


def _best_ratios(row):
    peers = _peer_ratios(row)
    groups = {BEST_PEER: list(peers)}
    if row.get("avx2"):
        groups[BEST_HELD_PEER] = peers.keys() - _unheld(row)
    return {group: min(map(peers.get, names)) for group, names in groups.items() if names}


def _unheld(row):
    """The engines that were to be held to AVX2, and are not known to have been."""
    return {
        name for name, each in row["engines"].items() if row.get("avx2") and not each["is_avx2"]
    }


def floor(row):
    """The seconds that the arithmetic or the bytes take at the ceiling, whichever is longer.

    The count is of the direct algorithm, so Winograd's convolution can come in below it.
    """
    demands = (row["flops"], row["flops_ceiling"]), (row["least_bytes"], row["ceiling"])
    return max((amount / rate for amount, rate in demands if rate), default=None)


def _ratios(row):
    """Each other engine's time over ours."""
    seconds = {name: result["seconds"] for name, result in row["engines"].items()}
    ours = seconds.pop(OURS, None)
    return {name: theirs / ours for name, theirs in seconds.items()} if ours else {}


def _peer_ratios(row):
    ratios = _ratios(row)
    return {name: ratios[name] for name in ratios if ENGINES[name].package != "stridewise"}


def faults(rows):
    """Everything that makes a time unfit to quote."""
    found = []
    for row in rows:
        problems = list(row["failures"].items())
        for name, result in row["engines"].items():
            if not result["error"] <= _tolerance(row):
                problems.append((name, f"relative error {result['error']:.1e}"))
            for kind in ("breaks", "fallbacks"):
                if result.get(kind) and not row.get("may_break"):
                    problems.append((name, f"{result[kind]} {kind}"))
        found += [f"{_label(row)}, {name}: {problem}" for name, problem in problems]
    return found


def _tolerance(row):
    return row.get("tolerance", TOLERANCE)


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
    if any(row.get("avx2") for row in rows):
        yield "\n".join(
            ["Every engine was held to AVX2, unless it is listed here.", *_not_held(rows)]
        )
    yield "Median time of a call (and how many times ours that is):"
    yield _by_engine(
        rows,
        _time,
        fastest=_margin,
        floor=lambda row: floor(row) and duration(floor(row)),
        kernels=lambda row: row["engines"].get(OURS, {}).get("kernels"),
    )
    if multiplying := [row for row in rows if row["flops"]]:
        yield "GFLOP/s of products and convolutions, beside multiply-adds in registers:"
        yield _by_engine(
            multiplying,
            lambda row, result: f"{row['flops'] / result['seconds'] / 1e9:.1f}",
            ceiling=lambda row: f"{row['flops_ceiling'] / 1e9:.0f}",
            GFLOP=lambda row: f"{row['flops'] / 1e9:.3g}",
        )
    if streaming := [row for row in rows if row["ceiling"]]:
        yield "GB/s of the least bytes moved, beside the best copy or triad of as many bytes:"
        yield _by_engine(
            streaming,
            lambda row, result: f"{row['least_bytes'] / result['seconds'] / 1e9:.1f}",
            ceiling=lambda row: f"{row['ceiling'] / 1e9:.1f}",
            MB=lambda row: f"{row['least_bytes'] / 1e6:.0f}",
        )
    yield "First call. Caches start empty unless kept, and the first row also loads each compiler:"
    yield _first_calls(rows)
    if weighed := [row for row in rows if any(map(_peak, row["engines"].values()))]:
        yield "Peak resident MB above the inputs:"
        yield _by_engine(weighed, lambda row, result: _peak(result))
    if rounded := [row for row in rows if _tolerance(row) > TOLERANCE]:
        yield "Relative error of the workloads that round more. Any ceiling is still float32's:"
        yield _by_engine(rounded, lambda row, result: f"{result['error']:.2g}", allowed=_tolerance)
    if means := speedups(rows):
        yield "Geometric mean of our compiled speed, without the fixed size:"
        lowest = speedups(rows, min)
        lines = [f"- {means[name]:.2f}x {name} (lowest {lowest[name]:.2f}x)" for name in means]
        yield "\n".join([*lines, *_verdicts(rows)])
    if ratios := eager_speeds(rows):
        yield f"Our eager mode: {eager_summary(ratios)}"
    problems = [f"- FAULT: {fault}" for fault in faults(rows)]
    allowed = "what is allowed" if rounded else TOLERANCE
    yield "\n".join(problems) or f"Every result is within {allowed} of the float64 reference."


def eager_speeds(rows):
    """For each workload, PyTorch's eager time over ours. Fixed sizes are left out."""
    return {
        _label(row): results["torch"]["seconds"] / results["eager"]["seconds"]
        for row in rows
        if row["size"] != FIXED and {"eager", "torch"} <= (results := row["engines"]).keys()
    }


def eager_summary(ratios):
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    return f"{mean:.2f}x PyTorch eager (lowest {ratios[worst]:.2f}x, on {worst})"


def _first_calls(rows):
    """Where graphs may break, also how each workload was compiled."""
    timed = [
        {name: duration(result["first_call"]) for name, result in row["engines"].items()}
        | {name: f"over {limit} s" for name, limit in row.get("over_the_limit", {}).items()}
        for row in rows
    ]
    names = [name for name in ENGINES if any(name in each for each in timed)]
    facts = {}
    if OURS in names and any(row.get("may_break") for row in rows):
        facts = {"breaks": "breaks", "fallbacks": "fallbacks", "direct": "is_direct"}
    lines = [
        [
            _label(row),
            *(times.get(name, "-") for name in names),
            *(str(row["engines"].get(OURS, {}).get(key, "-")) for key in facts.values()),
        ]
        for row, times in zip(rows, timed)
    ]
    return table(["workload", *names, *facts], lines)


def _not_held(rows):
    for name in _engines(rows):
        if labels := [_label(row) for row in rows if name in _unheld(row)]:
            yield f"- NOT HELD: {name}, on {', '.join(labels)}"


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


def _margin(row):
    return (peers := _peer_ratios(row)) and f"{min(peers.values()):.2f}x"


def _verdicts(rows):
    """Against the fastest peer of each workload: the mean at each size, and every loss."""
    margins = {_label(row): min(peers.values()) for row in rows if (peers := _peer_ratios(row))}
    for size in dict.fromkeys(row["size"] for row in rows):
        alike = [row for row in rows if row["size"] == size]
        if 2 < len(alike) < len(rows) and (mean := speedups(alike).get(BEST_PEER)):
            yield f"- {mean:.2f}x {BEST_PEER}, over the {size} sizes alone"
    for label in sorted(margins, key=margins.get):
        if margins[label] < 1:
            yield f"- LOSS: {label}, {margins[label]:.2f}x {BEST_PEER}"
