"""Time the kernel and model suites on a GPU with one engine, and print a line of JSON for each.

Models get random weights, so nothing is downloaded.
"""

import argparse
import dataclasses
import functools
import json
import statistics

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.model_workloads import MODELS
from stridewise.bench.workloads import KERNELS, cases

NAMES = ("compiled", "eager", "torch", "torch.compile")
SIZES = ("large", "usual")
COPY, COPIED_FLOATS = "copy", 1 << 27
WARM_UP_CALLS, ROUNDS, BATCH_SECONDS, LONGEST_BATCH = 8, 5, 0.02, 1000
SAMPLED = 256  # Elements of each result, by which the engines are compared.


def suites(sizes=SIZES):
    offline = [dataclasses.replace(model, pretrained=None) for model in MODELS]
    return cases((*KERNELS, *offline), sizes)


def seconds_per_call(torch, call):
    """The median over batches of calls, each between two events."""

    def batch(count):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / count

    batch(WARM_UP_CALLS)
    count = min(int(BATCH_SECONDS / batch(1)) + 1, LONGEST_BATCH)
    return statistics.median(batch(count) for _ in range(ROUNDS))


def measure_copy(engine, floats=COPIED_FLOATS):
    source, target = (engine.library.zeros(floats, device="cuda") for _ in range(2))
    seconds = seconds_per_call(engine.library, functools.partial(target.copy_, source))
    return {"workload": COPY, "seconds": seconds, "bytes": 8 * floats, "samples": []}


def measure(engine, workload, size):
    """The results of the first call, and the time of the engine's fastest variant."""
    torch, arrays, times = engine.library, workload.arrays(size), []
    # Compiling each of PyTorch's variants too would take longer than the whole check may.
    for options in engine.variants(workload) if engine.name == "torch" else [{}]:
        engine.forget()
        with torch.device("cuda"):
            call = engine.bind(workload, arrays, options)
        result = call()
        if not options:
            tensors = result if isinstance(result, (tuple, list)) else [result]
            outputs = [np.array(each.detach().cpu().numpy()) for each in tensors]
        times.append(seconds_per_call(torch, call))
    return {
        "workload": workload.name,
        "seconds": min(times),
        "bytes": workload.least_bytes(arrays, outputs),
        "samples": [each.ravel()[:: each.size // SAMPLED + 1].tolist() for each in outputs],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=NAMES)
    engine = ENGINES[parser.parse_args().engine]
    print(json.dumps(measure_copy(engine)), flush=True)
    for workload, size in suites():
        try:
            figures = measure(engine, workload, size)
        except Exception as error:
            figures = {"workload": workload.name, "error": f"{type(error).__name__}: {error}"}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
