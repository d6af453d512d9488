"""Time the kernel, feature and model suites on a GPU with one engine, and send a record for each.

Models get random weights, so nothing is downloaded.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import time
import traceback
import warnings

import numpy as np

from benchmarks.harness.engines import ENGINES, Engine
from benchmarks.harness.gpu_parts import send
from benchmarks.workloads.gpu_workloads import FEATURES
from benchmarks.workloads.model_workloads import MODELS
from stridewise.bench.workloads import KERNELS, cases
from stridewise.capture.events import CompilerWarning

OURS = ("compiled", "eager")
NAMES = (*OURS, "torch", "torch.compile")
SIZES = ("large", "usual")
COPY, COPIED_FLOATS = "copy", 1 << 27
WARM_UP_CALLS, ROUNDS, BATCH_SECONDS, LONGEST_BATCH = 8, 5, 0.02, 1000
RESOLUTION = 5e-7  # Of events, in seconds.
SAMPLED = 256  # Elements of each result, by which the engines are compared.


def suites(sizes=SIZES):
    offline = [dataclasses.replace(model, pretrained=None) for model in MODELS]
    return cases((*KERNELS, *FEATURES, *offline), sizes)


class HostEvent:
    """For a rehearsal, in which PyTorch runs on the CPU."""

    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


@dataclasses.dataclass
class Timer:
    engine: Engine
    device: str = "cuda"
    is_timed: bool = True

    def event(self):
        on_gpu = self.device == "cuda"
        return self.engine.library.cuda.Event(enable_timing=True) if on_gpu else HostEvent()

    def seconds_per_call(self, call):
        """The median over batches of calls, each between two events."""

        def batch(count):
            start, end = self.event(), self.event()
            start.record()
            for _ in range(count):
                call()
            end.record()
            end.synchronize()
            return max(start.elapsed_time(end) / 1000, RESOLUTION) / count

        warming_up = batch(WARM_UP_CALLS)
        if not self.is_timed:
            return warming_up
        count = min(int(BATCH_SECONDS / batch(1)) + 1, LONGEST_BATCH)
        return statistics.median(batch(count) for _ in range(ROUNDS))

    def measure_copy(self, floats):
        source, target = (self.engine.library.zeros(floats, device=self.device) for _ in range(2))
        seconds = self.seconds_per_call(functools.partial(target.copy_, source))
        return {"seconds": seconds, "bytes": 8 * floats, "samples": []}

    def measure(self, workload, size):
        """The results of the first call, and the time of the engine's fastest variant."""
        engine, arrays, times = self.engine, workload.arrays(size), []
        # Compiling each of PyTorch's variants too would take longer than the whole check may.
        for options in engine.variants(workload) if engine.name == "torch" else [{}]:
            engine.forget()
            with engine.library.device(self.device):
                call = engine.bind(workload, arrays, options)
            if not options:
                outputs = self._downloaded(call())
            times.append(self.seconds_per_call(call))
        return {
            "seconds": min(times),
            "bytes": workload.least_bytes(arrays, outputs),
            "samples": [each.ravel()[:: each.size // SAMPLED + 1].tolist() for each in outputs],
        }

    def _downloaded(self, result):
        tensors = result if isinstance(result, (tuple, list)) else [result]
        if any(each.device.type != self.device for each in tensors):
            raise RuntimeError(f"a result is not on {self.device}")
        return [np.array(each.detach().cpu().numpy()) for each in tensors]


def report(timer, name, measure):
    """A compiler that gives way to the interpreter or to eager mode only warns. Here that fails."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CompilerWarning)
            figures = measure()
        for each in caught:
            if issubclass(each.category, CompilerWarning):
                raise each.message
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        send(workload=name, error=summary, traceback=traceback.format_exc())
        if timer.device == "cuda":  # After a fault in a kernel this raises, and ends the process.
            timer.engine.library.cuda.synchronize()
    else:
        send(workload=name, **figures)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=NAMES)
    parser.add_argument("workloads", nargs="*", help="all of them by default")
    parser.add_argument("--untimed", action="store_true", help="only fill the compilers' caches")
    parser.add_argument("--emulated", action="store_true", help="tiny sizes; PyTorch on the CPU")
    options = parser.parse_args(arguments)
    device = "cpu" if options.emulated and options.engine not in OURS else "cuda"
    timer = Timer(ENGINES[options.engine], device, not options.untimed)
    floats, sizes = (SAMPLED, ["tiny"]) if options.emulated else (COPIED_FLOATS, SIZES)
    measures = {COPY: functools.partial(timer.measure_copy, floats)}
    measures |= {
        case.workload.name: functools.partial(timer.measure, *case) for case in suites(sizes)
    }
    with contextlib.ExitStack() as stack:
        if options.emulated and device == "cuda":
            from tests.cuda import emulator

            stack.enter_context(emulator.installed())
        for name in options.workloads or measures:
            report(timer, name, measures[name])


if __name__ == "__main__":
    main()
