"""Tokens a second of SmolLM2-135M, in decoding and on a prompt, beside llama.cpp.

Build llama.cpp's `llama-bench` and `llama-quantize` for this machine, and install `gguf`.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import stridewise
from benchmarks.harness import bandwidth, llama_cpp, processes, report, suite
from benchmarks.workloads import language_workloads as workloads, samples
from benchmarks.workloads.language_workloads import PROMPT, TOKENS
from stridewise.bench.measures import ROUNDS, alternate, duration


class Format(NamedTuple):
    rivals: tuple[str, ...]  # llama.cpp's kinds. The fastest one counts.
    most_divergence: float  # Far beyond rounding's: it only catches a wrong result.


FORMATS = {
    "float32": Format(("F32",), 1e-7),
    "bfloat16": Format(("F16", "BF16"), 0.02),
    "int8": Format(("Q8_0",), 0.05),
    "int4": Format(("Q4_0",), 1.5),
}


def main(arguments=None):
    options = _options(arguments)
    tokens = samples.prose(workloads.REPOSITORY)
    rows = run(options, workloads.SMOLLM2, workloads.published_weights(), tokens)
    options.output.mkdir(parents=True, exist_ok=True)
    results = {"machine": report.machine(), "rows": rows}
    (options.output / "language.json").write_text(json.dumps(results, indent=1) + "\n")
    text = "\n\n".join(sections(rows))
    (options.output / "language.md").write_text(text + "\n")
    print(text)
    if faults(rows):
        sys.exit(1)


def _options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's binaries")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tests", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--rounds", type=suite.positive, default=ROUNDS)
    parser.add_argument("--output", type=Path, default=suite.RESULTS)
    options = parser.parse_args(arguments)
    for program in llama_cpp.PROGRAMS if options.llama else ():
        if not (options.llama / program).is_file():
            parser.error(f"there is no {program} in {options.llama}")
    return options


def run(options, shape, weights, tokens):
    """A row for each format and test."""
    expected = workloads.reference(workloads.load(shape, weights), tokens, options.tests)
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        weights_path = folder / "weights.safetensors"
        stridewise.save(weights, weights_path)
        if peer := options.llama and llama_cpp.LlamaCpp(options.llama.resolve(), folder):
            peer.write(
                shape, weights, [kind for each in options.formats for kind in FORMATS[each].rivals]
            )
        for number_format in options.formats:
            print(number_format, file=sys.stderr)
            with processes.spawned(processes.KEEP_MEMORY | processes.caches_in(folder)) as ours:
                model = shape, weights_path, number_format
                nbytes, facts = ours(workloads.prepare, *model, tokens, expected)
                for test in options.tests:
                    row = {"format": number_format, "test": test, "bytes": nbytes, **facts[test]}
                    rows.append(row | _race(row, ours, peer, options.rounds))
    return rows


def _race(row, ours, peer, rounds):
    test, kinds = row["test"], FORMATS[row["format"]].rivals if peer else ()
    length = {"prompt" if test == PROMPT else "generated": TOKENS[test]}
    timers = {kind: functools.partial(peer.measure, kind, **length) for kind in kinds}
    rates = alternate({"ours": functools.partial(ours, workloads.measure, test)} | timers, rounds)
    settings = {
        name: [each[name] for each in rates[kind]] for kind in kinds for name in rates[kind][0]
    }
    # Each call reads every weight once.
    tokens_a_call = TOKENS[test] if test == PROMPT else 1
    limit = tokens_a_call * bandwidth.reading_ceiling(row["bytes"]) / row["bytes"]
    return {"ours": rates["ours"], "llama.cpp": settings, "bandwidth_limit": limit}


def faults(rows):
    return [
        f"- FAULT: {row['format']} {row['test']} diverges from float32 by {row['divergence']:.2g}"
        for row in rows
        if not row["divergence"] <= FORMATS[row["format"]].most_divergence
    ]


def sections(rows):
    yield "; ".join(f"{name} {value}" for name, value in report.machine().items())
    yield "Median tokens a second, and the most that reading our weights from memory allows:"
    header = ["test", "ours", "llama.cpp", "its best setting", "ratio", "limit"]
    yield report.table(header, [[_label(row), *_speeds(row)] for row in rows])
    yield "Our weights, the KL divergence from eager float32 on these tokens, and compiling:"
    yield report.table(
        ["test", "MB", "KL", "first call"], [[_label(row), *_costs(row)] for row in rows]
    )
    yield from faults(rows)


def _label(row):
    return f"{row['test']} {row['format']}"


def _speeds(row):
    ours, against = statistics.median(row["ours"]), ["-"] * 3
    if theirs := {name: statistics.median(each) for name, each in row["llama.cpp"].items()}:
        best = max(theirs, key=theirs.get)
        against = [f"{theirs[best]:,.1f}", best, f"{ours / theirs[best]:.2f}x"]
    return [f"{ours:,.1f}", *against, f"{row['bandwidth_limit']:,.0f}"]


def _costs(row):
    return [f"{row['bytes'] / 1e6:.0f}", f"{row['divergence']:.2g}", duration(row["first_call"])]


if __name__ == "__main__":
    main()
