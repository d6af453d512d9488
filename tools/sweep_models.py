"""Compare tiny transformers models with PyTorch: outputs, gradients and greedy tokens.

    python -m tools.sweep_models              # Every type.
    python -m tools.sweep_models llama t5

PyTorch runs first, in a process of its own. It decides which types can be made tiny, and leaves
their weights, inputs and results in the cache. Stridewise then runs each, eagerly and compiled.
"""

import argparse
import collections
import gc
import importlib.metadata
import multiprocessing
import pickle
import subprocess
import sys
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
import platformdirs

ROOT = Path(__file__).parents[1]
TOLERANCE = 1e-3  # Of a tensor's largest element.
MASKED = 1e30  # A number beyond this stands for infinity.
NEW_TOKENS = 3
MATCHES, DIFFERS, FAILS, LEFT_OUT = "matches", "differs", "fails", "left out"


def as_array(tensor):
    return tensor.detach().cpu().numpy().copy()


def tensors_in(value, path):
    if isinstance(value, (dict, list, tuple)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(child, f"{path}[{key!r}]")
    elif hasattr(value, "requires_grad"):
        yield path, value


def observe(model, inputs, generates):
    """All that is compared, by name."""
    import torch

    from tools.tiny_models import noise

    model.zero_grad()
    seen, loss = {}, 0
    results = model(**{name: torch.tensor(value) for name, value in inputs.items()})
    for name, result in tensors_in(results, "output"):
        seen[name] = as_array(result)
        if result.requires_grad:
            is_masked = ~(result.abs() < MASKED)
            loss = loss + (result.masked_fill(is_masked, 0) * noise(name, result.shape)).sum()
    if isinstance(loss, torch.Tensor):
        loss.backward()
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            seen[f"gradient of {name}"] = as_array(weight.grad)
    if generates:
        prompt = {
            name: torch.tensor(each) for name, each in inputs.items() if "decoder" not in name
        }
        tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1)
        seen["greedy tokens"] = as_array(tokens)
    return seen


def first_difference(seen, expected):
    if seen.keys() != expected.keys():
        return f"only one side has {min(seen.keys() ^ expected.keys())}"
    gradients = [each for name, each in expected.items() if name.startswith("gradient")]
    # A gradient that is zero in theory is all rounding, of the size that the others set.
    floor = 1e-3 * max(map(_magnitude, gradients), default=0)
    for name, wanted in expected.items():
        got = seen[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        scale = max(_magnitude(wanted), floor if name.startswith("gradient") else 0)
        allowed = TOLERANCE * scale if wanted.dtype.kind == "f" else 0
        if not np.allclose(got, wanted, rtol=0, atol=allowed, equal_nan=True):
            return f"{name} is off by {_magnitude(got * 1.0 - wanted):.2g} in {scale:.2g}"
    return None


def _magnitude(array):
    sizes = np.abs(array.astype(float))
    return sizes[sizes < MASKED].max(initial=0)


def record(model_type, dtype):
    """What PyTorch makes of a type."""
    import torch

    from tools import tiny_models

    tiny = tiny_models.build(model_type)
    model = tiny.model.to(getattr(torch, dtype))
    inputs = {
        name: as_array(each.to(model.dtype) if each.is_floating_point() else each)
        for name, each in tiny.inputs.items()
    }
    weights = {name: as_array(each) for name, each in model.state_dict().items()}
    expected = observe(model, inputs, generates=False)
    if not expected or any(np.isnan(each).any() for each in expected.values()):
        return LEFT_OUT, "PyTorch gives NaN, or no tensor"
    torch.manual_seed(1)
    np.random.seed(1)
    if first_difference(observe(model, inputs, generates=False), expected):
        return LEFT_OUT, "its results are random"
    if model.can_generate():
        try:
            expected = observe(model, inputs, generates=True)
        except Exception:
            print(f"{model_type} cannot generate on PyTorch", file=sys.stderr)
    return MATCHES, (tiny.recipe, weights, inputs, expected)


def compare(model_type, dtype, recorded, modes):
    import torch

    from tools import tiny_models

    recipe, weights, inputs, expected = recorded
    model = tiny_models.new_model(model_type, recipe).to(getattr(torch, dtype))
    model.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
    with torch.no_grad():  # As `build` has on PyTorch: a model may keep what its first call makes.
        model(**{name: torch.tensor(each) for name, each in inputs.items()})
    for mode in modes:
        if mode == "compiled":
            model.compile()
        seen = observe(model, inputs, generates="greedy tokens" in expected)
        if difference := first_difference(seen, expected):
            return DIFFERS, f"{mode}, {difference}"
    return MATCHES, "with tokens" if "greedy tokens" in expected else ""


def isolated(function, *args, seconds):
    """Call it in a fork, so that a crash, a hang or a leak ends with the one model."""

    def child():
        try:
            sender.send(function(*args))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = " ".join(str(error).split())[:300]
            where = f"{Path(place.filename).name}:{place.lineno}"
            sender.send((FAILS, f"{type(error).__name__}: {message} ({where})"))

    gc.freeze()  # Or the fork's first collection would copy the whole heap.
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else (FAILS, f"it took over {seconds} s")
    except EOFError:
        return FAILS, "the process died"
    finally:
        process.kill()
        process.join()


def chosen_types(arguments):
    """This also imports all that the forks share."""
    import transformers.modeling_utils

    from tools import tiny_models

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if unknown := set(arguments.types) - set(tiny_models.model_types()):
        sys.exit(f"transformers has no model type {min(unknown)!r}")
    return arguments.types or tiny_models.model_types()


def path_of(model_type, arguments):
    return arguments.cache / f"{model_type}.{arguments.dtype}.pickle"


def run_pytorch(arguments):
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for model_type in chosen_types(arguments):
        if not (path := path_of(model_type, arguments)).exists():
            outcome = isolated(record, model_type, arguments.dtype, seconds=arguments.seconds)
            (partial := path.with_suffix(".partial")).write_bytes(pickle.dumps(outcome))
            partial.rename(path)


def run_stridewise(arguments):
    import stridewise
    from stridewise.capture.events import CompilerWarning

    stridewise.install_as_torch()
    types, counts = chosen_types(arguments), collections.Counter()
    warnings.simplefilter("error", CompilerWarning)  # Or it would fall back, and match.
    stridewise.compile(stridewise.exp)(stridewise.ones(1))  # So that no fork loads the compiler.
    for model_type in types:
        verdict, detail = pickle.loads(path_of(model_type, arguments).read_bytes())
        if verdict == MATCHES:
            verdict, detail = isolated(
                compare,
                model_type,
                arguments.dtype,
                detail,
                arguments.modes,
                seconds=arguments.seconds,
            )
        else:
            verdict = LEFT_OUT
        counts[verdict] += 1
        print(f"{model_type:<32} {verdict:<9} {detail}".rstrip(), flush=True)
    compared = counts.total() - counts[LEFT_OUT]
    print(
        f"{counts[MATCHES]} of {compared} types match, {counts[DIFFERS]} differ and "
        f"{counts[FAILS]} fail; {counts[LEFT_OUT]} are left out"
    )
    return int(counts[MATCHES] < (len(arguments.types) or compared))


def main():
    version = importlib.metadata.version("transformers")
    sources = zlib.crc32(Path(__file__).read_bytes() + (ROOT / "tools/tiny_models.py").read_bytes())
    cache = platformdirs.user_cache_path("stridewise-sweep") / f"{version}-{sources:x}"
    modes = ["eager", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--oracle", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--cache", type=Path, default=cache, help="for PyTorch's results")
    parser.add_argument("--seconds", type=int, default=300, help="the limit for one type")
    parser.add_argument("--record", action="store_true", help="run only PyTorch")
    arguments = parser.parse_args()
    arguments.cache = arguments.cache.resolve()
    if arguments.record:
        from tools.oracle import import_torchvision

        import_torchvision()
        return run_pytorch(arguments)
    options = [f"--{name}={vars(arguments)[name]}" for name in ("cache", "dtype", "seconds")]
    command = [arguments.oracle, "-m", "tools.sweep_models", "--record", *options, *arguments.types]
    is_cached = arguments.types and all(path_of(x, arguments).exists() for x in arguments.types)
    if not is_cached and subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"the run on PyTorch, in {arguments.oracle}, has failed")
    return run_stridewise(arguments)


if __name__ == "__main__":
    sys.exit(main())
