"""What a release lets users pickle, and its public names. Run this to store both.

    PYTHONPATH=<the release>:. python -P -m tests.compatibility.released version2

The stored files are never written again: each release that adds something gets new ones.
"""

import functools
import importlib
import inspect
import json
import lzma
import pickle
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import stridewise as torch
from stridewise import nn, optim
from stridewise.optim import lr_scheduler
from stridewise.utils import data

FOLDER = Path(__file__).parent
INTERNAL = {"eager", "ir", "passes", "codegen", "capture", "cli", "bench"}
SAMPLES = {}  # For each name, how to make the object, and how to see it work.


def namespaces(module):
    yield module
    for each in pkgutil.iter_modules(vars(module).get("__path__", [])):
        if each.name[0] != "_" and not (module is torch and each.name in INTERNAL):
            yield from namespaces(importlib.import_module(f"{module.__name__}.{each.name}"))


def listed_objects():
    """All that an `__all__` lists, by path."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in namespaces(torch)
        for name in (getattr(module, "__all__", ()) if module is not torch.ops else ())
    }


def class_members(objects):
    """By path: the public members of each class, but for those that a listed base has too."""
    classes = {each: path for path, each in reversed(objects.items()) if isinstance(each, type)}
    for owner, path in classes.items():
        bases = [base for base in owner.__mro__[1:] if base in classes]
        for name in dir(owner):
            member = getattr(owner, name, None)
            is_public = name[0] != "_" or (name.endswith("__") and inspect.isfunction(member))
            home = next((base for base in owner.__mro__ if name in vars(base)), object)
            is_own = not any(issubclass(base, home) for base in bases)
            if is_public and is_own and home.__module__.startswith("stridewise"):
                yield f"{path}.{name}", member


def parameters_of(member):
    """Each one's name, kind and default. Only plain defaults have the same text everywhere."""
    try:
        parameters = inspect.signature(member).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (bool, int, float, str, type(None), torch.dtype)

    def text(default):
        return repr(default) if isinstance(default, plain) else "..."

    return [
        [each.name, each.kind.name, None if each.default is each.empty else text(each.default)]
        for each in parameters
    ]


# What the pickles call. They name these, so none may be renamed.


def double_output(module, args, output):
    return 2 * output


def shift_input(module, args):
    return args[0] + 1


def halve_gradients(module, inputs, outputs):
    return tuple(each / 2 for each in inputs)


def do_nothing(*args):
    pass


def decay(epoch):
    return 0.5**epoch


def wave(x):
    return x.sin() + 1


@torch.compile
def compiled_wave(x):
    return x.sin() + 2


class Subclass(torch.Tensor):
    pass


# The samples.


def sample(name, make, use=repr):
    SAMPLES[name] = make, use


def made(name):
    torch.manual_seed(0)
    return SAMPLES[name][0]()


def observed(name, value):
    torch.manual_seed(1)
    return type(value).__name__, SAMPLES[name][1](value)


def matrix():
    return torch.tensor([[2.0, 1.0], [1.0, 3.0]])


def called(function):
    return repr(function(matrix()))


def trained(module):
    x = matrix().requires_grad_()
    (output := module(x)).square().sum().backward()
    return repr(module), repr([output.detach(), x.grad, *[p.grad for p in module.parameters()]])


def with_attribute():
    tensor = matrix()
    tensor.note = "kept"
    return tensor


def sharing(views):
    views[0].zero_()
    return repr(views)


sample("tensor", lambda: matrix().t(), lambda x: (repr(x), x.stride()))
sample("variable", lambda: matrix().requires_grad_())
sample("meta tensor", lambda: torch.empty(2, device="meta"))
sample("tensor with an attribute", with_attribute, vars)
sample("views", lambda: ((x := matrix()), x[1]), sharing)
sample("subclass", lambda: matrix().as_subclass(Subclass))
sample("parameter", lambda: nn.Parameter(matrix()))
sample("buffer", lambda: nn.Buffer(matrix(), persistent=False), lambda x: (repr(x), vars(x)))
sample("storage", lambda: matrix().untyped_storage(), lambda storage: storage.nbytes())
sample("device", lambda: [torch.device("cpu"), torch.device("cuda:1"), torch.device("meta")])
sample("size", lambda: matrix().shape)
sample("finfo", lambda: torch.finfo(torch.float16), lambda info: (info.eps, repr(info)))
sample("iinfo", lambda: torch.iinfo(torch.int8), lambda info: (info.max, repr(info)))
sample("bound method", lambda: matrix().add, called)
sample("partial operator", lambda: functools.partial(torch.softmax, dim=0), called)
sample("packed sequence", lambda: nn.utils.rnn.pack_sequence([matrix(), matrix()[:1]]))
sample("state dict", lambda: nn.BatchNorm1d(2).state_dict())
sample("incompatible keys", lambda: nn.Linear(1, 1).load_state_dict({}, strict=False))


def of_each_dtype(are_for_storing):
    """Those for storing data came in a later release, so they are a sample of their own."""
    return [
        matrix().to(dtype)
        for name, dtype in sorted(vars(torch).items())
        if isinstance(dtype, torch.dtype)
        and not name.startswith("q")  # No conversion makes a quantized tensor.
        and name.startswith(("float8", "uint16", "uint32", "uint64")) == are_for_storing
    ]


sample("tensors of each dtype", lambda: of_each_dtype(False))
sample("tensors of each dtype for storing data", lambda: of_each_dtype(True))
sample(
    "generator",
    lambda: torch.Generator().manual_seed(3),
    lambda generator: torch.rand(2, generator=generator).tolist(),
)

RESULTS = (
    "aminmax", "frexp", "histogram", "svd", "linalg.cholesky_ex", "linalg.eigh", "linalg.inv_ex",
    "linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex", "linalg.qr", "linalg.slogdet",
    "linalg.svd", "sort",
)  # fmt: skip


def fields(result):
    return [(name, getattr(result, name).round(decimals=3).tolist()) for name in result._fields]


def result_of(name, *args):
    results = functools.reduce(getattr, name.split("."), torch)(matrix(), *args)
    return type(results)(*[each.float() for each in results])


for name in RESULTS:
    sample(f"result of {name}", functools.partial(result_of, name), fields)
for name in ("linalg.lstsq", "linalg.solve_ex", "triangular_solve"):
    sample(f"result of {name}", lambda name=name: result_of(name, matrix()), fields)
sample("result of max", lambda: matrix().max(0))


def inside(mode):
    with mode:
        states = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *states, torch.is_anomaly_enabled(), (matrix() @ matrix()).dtype


def entered(make):
    """Some modes take effect when they are made."""
    with (mode := make()):
        return mode


sample("no_grad", torch.no_grad, inside)
sample("enable_grad", torch.enable_grad, inside)
sample("inference_mode", torch.inference_mode, inside)
sample("set_grad_enabled", lambda: entered(lambda: torch.set_grad_enabled(False)), inside)
sample(
    "set_detect_anomaly", lambda: entered(lambda: torch.autograd.set_detect_anomaly(True)), inside
)
sample("autocast", lambda: torch.autocast("cpu"), inside)


def hooked():
    module = nn.Linear(2, 2)
    handles = [
        module.register_forward_hook(double_output),
        module.register_forward_pre_hook(shift_input),
        module.register_full_backward_hook(halve_gradients),
        module.register_state_dict_pre_hook(do_nothing),
        module.register_load_state_dict_post_hook(do_nothing),
    ]
    return module, handles


def unhooked(pair):
    module, handles = pair
    before = trained(module)
    for handle in handles:
        handle.remove()
    return before, trained(module)


def compiled_in_place():
    module = nn.Linear(2, 2)
    module.compile()
    return module


def compiled_with_hook():
    module = torch.compile(nn.Linear(2, 2))
    module.register_forward_hook(double_output)
    return module


def network():
    return nn.Sequential(
        nn.Linear(2, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(), nn.LayerNorm(4),
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 1), nn.MaxPool2d(2), nn.Flatten(),
    )  # fmt: skip


def counted(compiled):
    """That it has stats shows that it is compiled."""
    return called(compiled), torch.stats(compiled).calls > 0


def stats():
    (compiled := torch.compile(wave))(matrix())
    return torch.stats(compiled)


sample("network", network, trained)
sample("transformer", lambda: nn.TransformerEncoderLayer(2, 1, 2, activation="gelu"), trained)
sample("lstm", lambda: nn.LSTM(2, 2), called)
sample("containers", lambda: nn.ModuleDict({"a": nn.ParameterList([matrix()])}))
sample("weight norm", lambda: nn.utils.weight_norm(nn.Linear(2, 2)), trained)
sample("spectral norm", lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), trained)
sample("synchronised batch norm", lambda: nn.SyncBatchNorm(2), trained)
sample("module with hooks", hooked, unhooked)
sample(
    "handle of a tensor's hook",
    lambda: matrix().requires_grad_().register_hook(wave),
    lambda handle: handle.remove(),
)
sample("compiled function", lambda: torch.compile(wave, fullgraph=True, dynamic=True), counted)
sample("compiled operator", lambda: torch.compile(torch.exp), counted)
sample("decorated function", lambda: compiled_wave, counted)
sample("compiled module", lambda: torch.compile(nn.Linear(2, 2)), counted)
sample("compiled module with a hook", compiled_with_hook, counted)
sample("module compiled in place", compiled_in_place, trained)
sample("stats", stats, lambda stats: (stats.calls, stats.graphs_compiled))


def stepped(optimizer):
    (parameter,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        (loss := parameter.square().sum()).backward()
        return loss

    optimizer.step(closure)
    return repr(parameter)


def optimizer_of(kind=optim.SGD):
    stepped(optimizer := kind([nn.Parameter(matrix())], lr=0.1))
    return optimizer


def optimizer_with_hooks():
    optimizer = optimizer_of(optim.Adam)
    optimizer.register_step_pre_hook(do_nothing)
    return optimizer, optimizer.register_step_post_hook(do_nothing)


def scheduled(scheduler):
    stepped(scheduler.optimizer)
    scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return scheduler.get_last_lr()


def scheduler_of(name, *args):
    scheduled(scheduler := getattr(lr_scheduler, name)(optimizer_of(), *args))
    return scheduler


for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop", "LBFGS"):
    sample(name, functools.partial(optimizer_of, getattr(optim, name)), stepped)
for name, *args in (
    ("StepLR", 1), ("LambdaLR", decay), ("MultiStepLR", [2]), ("CosineAnnealingLR", 5),
    ("OneCycleLR", 0.1, 10), ("ReduceLROnPlateau",),
):  # fmt: skip
    sample(name, functools.partial(scheduler_of, name, *args), scheduled)
sample("optimizer with hooks", optimizer_with_hooks, lambda x: (x[1].remove(), stepped(x[0])))
sample("scaler", lambda: torch.GradScaler("cpu", 4), lambda scaler: called(scaler.scale))


def dataset():
    return data.TensorDataset(torch.arange(4))


def items(iterable):
    return repr(list(iterable))


sample("dataset", dataset, items)
sample("subsets", lambda: data.ConcatDataset(data.random_split(dataset(), [1, 3])), items)
sample("loader", lambda: data.DataLoader(dataset(), 2, True, generator=torch.Generator()), items)
sample("weighted sampler", lambda: data.WeightedRandomSampler([1, 2], 3), items)
sample("distributed sampler", lambda: data.DistributedSampler(dataset(), 2, 1), items)


def exported():
    return torch.export.export(nn.Linear(2, 2), (matrix(),))


def graph_breaks():
    return torch.explain(lambda x: x + x.sum().item())(matrix()).breaks


def profiled():
    with torch.profiler.profile() as profile:
        matrix().exp()
    return profile.key_averages()


sample("exported program", exported, lambda program: called(program.module()))
sample("dimension", lambda: torch.export.Dim("batch", min=2))
sample("graph breaks", graph_breaks, lambda breaks: [bool(str(each)) for each in breaks])
sample("profile", profiled, lambda events: [each.key for each in events].count("aten::exp"))
sample("comparison", lambda: torch.benchmark(wave, matrix()), lambda x: (x.name, x.agrees))


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error)("what happened")
    raise AssertionError(f"{function} raised nothing")


sample("singular matrix", lambda: raised(torch.linalg.inv, torch.zeros(2, 2)))
sample(
    "graph break", lambda: raised(torch.compile(lambda x: x.sum().item(), fullgraph=True), matrix())
)
sample("out of memory", lambda: torch.cuda.OutOfMemoryError("what happened"))
sample("export error", lambda: torch.export.ExportError("what happened"))


def pickles_by_name(objects):
    """Those that are pickled as a reference, and so load as the very same object."""
    for path, member in objects.items():
        try:
            if not isinstance(member, ModuleType) and pickle.loads(pickle.dumps(member)) is member:
                yield path, pickle.dumps(member)
        except (pickle.PicklingError, AttributeError, TypeError):
            continue


def store(version):
    objects = listed_objects()
    members = dict(class_members(objects))
    names = {
        "listed": {path: parameters_of(each) for path, each in objects.items()},
        "members": {path: parameters_of(each) for path, each in members.items()},
    }
    pickles = {
        "names": dict(pickles_by_name(objects | members)),
        "samples": {name: pickle.dumps(made(name)) for name in SAMPLES},
    }
    (FOLDER / f"{version}.names.xz").write_bytes(lzma.compress(json.dumps(names).encode()))
    (FOLDER / f"{version}.pickles.xz").write_bytes(lzma.compress(pickle.dumps(pickles)))


if __name__ == "__main__":  # Pickles must name this module by its path.
    importlib.import_module("tests.compatibility.released").store(sys.argv[1])
