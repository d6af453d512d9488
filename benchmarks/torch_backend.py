"""Unmodified PyTorch models through `torch.compile`: our back end against Inductor and eager mode.

It needs `transformers`, and downloads the weights. Each first call has a fresh process and empty
caches, and includes PyTorch's own tracing.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile

from benchmarks.harness import processes, report
from benchmarks.harness.suite import positive
from benchmarks.workloads.model_workloads import MODELS, USUAL
from stridewise.bench.measures import alternate, duration, relative_error, seconds_per_call, timed

OURS, INDUCTOR, EAGER = "stridewise", "inductor", "eager"

_call = None


def distilgpt2(torch, batch, length):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, {"input_ids": torch.randint(model.config.vocab_size, (batch, length))}


def minilm(torch, batch, length):
    import transformers

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    is_text = torch.arange(length) < torch.linspace(length, length / 2, batch)[:, None]
    return model, {"input_ids": tokens, "attention_mask": is_text.long()}


def resnet18(torch, batch, length):
    (workload,) = (each for each in MODELS if each.name == "resnet18")
    model, _ = workload.load(torch, workload.arrays(USUAL))
    return model, {"input": torch.randn(batch, 3, 224, 224)}


LOADERS = {loader.__name__: loader for loader in (distilgpt2, minilm, resnet18)}


def prepare(name, engine, batch, length):
    """Compile a model in this process, and hold its results to those of eager mode."""
    global _call
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, inputs = LOADERS[name](torch, batch, length)
    expected, fallbacks = _arrays(torch, model.eval()(**inputs)), []
    settings = {OURS: {"backend": OURS, "options": {"on_fallback": fallbacks.append}}}

    def first_call():
        global _call
        run = model if engine == EAGER else torch.compile(model, **settings.get(engine, {}))
        _call = functools.partial(run, **inputs)
        return _call()

    seconds, result = timed(first_call)
    pairs = zip(_arrays(torch, result), expected, strict=True)
    error = max(relative_error(*pair) for pair in pairs)
    return {"first_call": seconds, "error": error, "fallbacks": [*map(str, fallbacks)]}


def _arrays(torch, result):
    leaves = torch.utils._pytree.tree_leaves(result)
    return [leaf.numpy() for leaf in leaves if isinstance(leaf, torch.Tensor)]


def measure():
    _call()
    return seconds_per_call(_call)


def contest(name, options):
    with contextlib.ExitStack() as stack:
        runs, results = {}, {}
        for engine in options.engines:
            caches = processes.caches_in(stack.enter_context(tempfile.TemporaryDirectory()))
            del caches["XDG_CACHE_HOME"]  # The downloaded weights are there.
            runs[engine] = stack.enter_context(processes.spawned(processes.KEEP_MEMORY | caches))
            results[engine] = runs[engine](prepare, name, engine, options.batch, options.length)
        timers = {engine: functools.partial(run, measure) for engine, run in runs.items()}
        for engine, samples in alternate(timers, options.rounds).items():
            results[engine]["seconds"] = statistics.median(samples)
    return results


def times(title, key, results, engines):
    """A table of one kind of time, with each engine's over ours."""
    lines = [
        [name, *(duration(row[each][key]) for each in engines)] for name, row in results.items()
    ]
    if OURS in engines:
        ratios = ([row[each][key] / row[OURS][key] for row in results.values()] for each in engines)
        means = [f"{statistics.geometric_mean(each):.2f}x" for each in ratios]
        lines.append(["geometric mean, over ours", *means])
    return report.table([title, *engines], lines)


def faults(results):
    for name, row in results.items():
        for engine, result in row.items():
            if not result["error"] <= report.TOLERANCE:
                yield f"{name}, {engine}: relative error {result['error']:.1e}"
            yield from (f"{name}, {engine}: {fallback}" for fallback in result["fallbacks"])


def main():
    engines = [OURS, INDUCTOR, EAGER]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="of each text, in tokens")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    results = {name: contest(name, options) for name in options.models}
    print(times("first call", "first_call", results, options.engines), end="\n\n")
    print(times("later calls", "seconds", results, options.engines), end="\n\n")
    worst = max(result["error"] for row in results.values() for result in row.values())
    print(f"The worst relative error against eager mode is {worst:.1e}.")
    found = [f"- FAULT: {fault}" for fault in faults(results)]
    print("\n".join(found) or "No operator fell back.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
