"""What `make gpu-check` has found so far. Whatever has not been seen to work is a problem."""

import collections
import os
import threading
import time

import numpy as np

from benchmarks.harness.gpu_parts import OUT_OF_TIME
from benchmarks.harness.gpu_timing import COPY, NAMES, OURS
from stridewise.bench.measures import duration, relative_error

TOLERANCE = 1e-2  # PyTorch's convolutions round to TF32.


class Findings:
    """Each goes at once to the terminal and to `gpu.log`. `gpu.md` is rewritten as they come."""

    def __init__(self, folder, heading, workloads, has_tests):
        self.heading, self.workloads, self.has_tests = heading, workloads, has_tests
        self.collected, self.outcomes, self.status = 0, {}, OUT_OF_TIME
        self.figures = {engine: {} for engine in NAMES}
        folder.mkdir(parents=True, exist_ok=True)
        self.log, self.path = folder / "gpu.log", folder / "gpu.md"
        self.log.write_text("")
        self._lock, self._start = threading.Lock(), time.monotonic()
        self.write()

    def say(self, text, aloud=True):
        line = f"[{time.monotonic() - self._start:3.0f} s] {text}"
        with self._lock, self.log.open("a", encoding="utf-8") as log:
            print(line, file=log)
            if aloud:
                print(line, flush=True)

    def note_test(self, record):
        if "collected" in record:
            self.collected = record["collected"]
            return
        test, outcome = record["test"], record["outcome"]
        if self.outcomes.get(test, "unfinished") in ("unfinished", "passed"):  # A failure stays.
            self.outcomes[test] = outcome
        if "why" in record:
            self.say(f"{outcome}: {test}\n{record['why']}")
            self.write()
        elif outcome == "passed":
            self.say(f"passed: {test}", aloud=False)

    def note_figures(self, engine, record):
        self.figures[engine][record["workload"]] = record
        outcome = record.get("traceback") or record.get("error") or duration(record["seconds"])
        self.say(f"{record['workload']}, {engine}: {outcome}")
        self.write()

    def problems(self):
        found = list(self._problems_of_tests()) if self.has_tests else []
        return found + [each for name in self.workloads for each in self._problems_of(name)]

    def write(self):
        parts = [self.heading, self._summary_of_tests(), *self._times()]
        problems = "\n".join(f"- {problem}" for problem in self.problems())
        parts.append(problems or "No problems were found.")
        text, draft = "\n\n".join(parts) + "\n", self.path.with_suffix(".draft")
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, self.path)
        return text

    def _summary_of_tests(self):
        if not self.has_tests:
            return "The tests were not asked for."
        counts = collections.Counter({"passed": 0})
        counts.update(self.outcomes.values())
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return f"Of {self.collected} tests: {listed}. The tracebacks are in {self.log.name}."

    def _problems_of_tests(self):
        yield from (f"{test}: {how}" for test, how in self.outcomes.items() if how != "passed")
        if not self.collected:
            yield "no tests were collected"
        if (waiting := self.collected - len(self.outcomes)) > 0:
            yield f"{waiting} tests were not run"
        if self.status is OUT_OF_TIME:
            yield "the tests did not end in time"
        elif self.status:
            yield f"pytest ended with status {self.status}"

    def _of(self, workload):
        return {engine: self.figures[engine].get(workload, {}) for engine in NAMES}

    def _problems_of(self, name):
        """PyTorch is the reference. That `torch.compile` fails or is cut off is only shown."""
        by_engine = self._of(name)
        for engine in (*OURS, "torch"):
            if "samples" not in by_engine[engine]:
                yield f"{name}, {engine}: {by_engine[engine].get('error', 'not run')}"
            elif engine in OURS and "samples" in by_engine["torch"]:
                error = _worst_error(by_engine[engine]["samples"], by_engine["torch"]["samples"])
                if not error <= TOLERANCE:
                    yield f"{name}, {engine}: its results are off by {error:.2g}"

    def _times(self):
        if not self.workloads:
            return ["Times were not asked for."]
        copies = [each for each in self._of(COPY).values() if "seconds" in each]
        bandwidth = max((each["bytes"] / each["seconds"] for each in copies), default=np.nan)
        titles = ["Workload", *NAMES, "Against torch.compile", "Of copy bandwidth"]
        table = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
        table += [_row(name, self._of(name), bandwidth) for name in self.workloads]
        note = f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s. Times are of one call, between events."
        return [note, "\n".join(table)]


def _worst_error(samples, expected):
    if list(map(len, samples)) != list(map(len, expected)):
        return np.inf
    errors = [
        relative_error(np.array(a, float), np.array(b, float)) for a, b in zip(samples, expected)
    ]
    return np.max(errors, initial=0)  # It keeps a NaN.


def _row(name, by_engine, bandwidth):
    times = [
        duration(each["seconds"]) if "seconds" in each else "failed" if each else "not run"
        for each in by_engine.values()
    ]
    ours, rival = by_engine["compiled"], by_engine["torch.compile"]
    speedup = share = ""
    if "seconds" in ours:
        share = f"{ours['bytes'] / ours['seconds'] / bandwidth:.0%}"
        speedup = f"{rival['seconds'] / ours['seconds']:.2f}x" if "seconds" in rival else ""
    return f"| {' | '.join([name, *times, speedup, share])} |"
