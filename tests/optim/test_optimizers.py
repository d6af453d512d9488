import copy
import importlib
import inspect
import pickle

import numpy as np
import pytest

import stridewise as sw
from stridewise.eager.core.primitive import Primitive
from tests.compiled import assert_steps_agree
from tests.nn.oracle import assert_as_in_pytorch, values

torch = pytest.importorskip("torch")

CONFIGURATIONS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.001, "momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.3, 0.6), "amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"maximize": True, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.1, "foreach": True}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    ("Adamax", {"betas": (0.5, 0.8), "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.1}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("ASGD", {"lambd": 0.1, "t0": 3, "weight_decay": 0.1}),
    ("Rprop", {"lr": 0.3, "step_sizes": (0.02, 0.4)}),
    ("Adafactor", {"lr": 0.4, "weight_decay": 0.1, "maximize": True}),
    ("Adafactor", {"beta2_decay": -0.5, "eps": (0.01, 0.3), "d": 1.5}),
    ("LBFGS", {"lr": 0.3, "max_iter": 3, "history_size": 4}),
    ("LBFGS", {"max_iter": 4, "line_search_fn": "strong_wolfe"}),
    ("LBFGS", {"lr": 40, "max_iter": 3, "max_eval": 30, "line_search_fn": "strong_wolfe"}),
    ("LBFGS", {"lr": 1e-3, "max_iter": 2, "max_eval": 9, "line_search_fn": "strong_wolfe"}),
]


class Problem:
    """A small network, with one parameter that never gets a gradient."""

    def __init__(self, lib, name, options, is_complex=False):
        random = np.random.default_rng(0)
        arrays = [random.normal(size=shape) for shape in [(3, 4), (4,), (), (2,)]]
        arrays = [a + 0.3j * a * a if is_complex else a for a in arrays]
        self.params = [lib.tensor(np.array(a) / 2, requires_grad=True) for a in arrays]
        self.data = lib.tensor(random.normal(size=(6, 3))).to(self.params[0].dtype)
        groups = [{"params": self.params[:1]}, {"params": self.params[1:], "lr": 0.03}]
        self.optimizer = getattr(lib.optim, name)(
            self.params if name == "LBFGS" else groups, **options
        )

    def closure(self):
        self.optimizer.zero_grad()
        weight, bias, scale, _ = self.params
        error = ((self.data @ weight + bias).sin() * scale - self.data[:, :1]).abs()
        loss = (error * error).mean()
        loss.backward()
        return loss.detach()

    def run(self, steps):
        losses = [self.optimizer.step(self.closure).item() for _ in range(steps)]
        return np.concatenate([losses, *[p.detach().numpy().ravel() for p in self.params]])


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
def test_follows_pytorch(name, options, is_complex):
    ours, theirs = (Problem(lib, name, options, is_complex) for lib in (sw, torch))
    if is_complex and name == "Adafactor":
        with pytest.raises(RuntimeError, match="complex"):
            ours.run(1)
        return
    steps = 2 if name == "LBFGS" else 12  # Line searches amplify rounding errors.
    np.testing.assert_allclose(ours.run(steps), theirs.run(steps), rtol=1e-9, atol=1e-11)
    saved, expected = ours.optimizer.state_dict(), theirs.optimizer.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    assert saved["state"].keys() == expected["state"].keys()
    for key, state in expected["state"].items():
        assert saved["state"][key].keys() == state.keys() - {"al"}
        for counter in state.keys() & {"step", "n_iter", "func_evals", "mu_product", "eta", "mu"}:
            assert float(saved["state"][key][counter]) == float(state[counter])


@pytest.mark.parametrize("number", [float, np.float64])
@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
@pytest.mark.sweep(one_in=2)
def test_a_compiled_step_follows_the_eager_one(name, options, number):
    options = {key: number(x) if type(x) is float else x for key, x in options.items()}

    def prepare():
        problem = Problem(sw, name, options)
        optimizer = problem.optimizer

        def run(step):
            loss = step()
            state = None if name == "LBFGS" else optimizer.state_dict()  # It holds rounded floats.
            return loss, [(p, p.grad) for p in problem.params], state

        return lambda: optimizer.step(problem.closure), run

    if name == "LBFGS":  # It reads values, and line searches amplify rounding errors.
        assert_steps_agree(prepare, calls=1 if "line_search_fn" in options else 3)
    else:
        assert assert_steps_agree(prepare, calls=8) >= 3


@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
def test_resumes_exactly(name, options):
    first, second = Problem(sw, name, options), Problem(sw, name, {})
    first.run(2)
    for old, new in zip(first.params, second.params):
        new.data.copy_(old.data)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    np.testing.assert_array_equal(second.run(2), first.run(2))


@pytest.mark.parametrize("name", sorted({name for name, _ in CONFIGURATIONS}))
def test_signature_is_pytorchs(name):
    def described(lib):
        parameters = inspect.signature(getattr(lib.optim, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert described(sw) == described(torch)


@pytest.mark.parametrize(("name", "options"), [c for c in CONFIGURATIONS if c[0] != "LBFGS"])
def test_a_step_reads_no_values_and_repeats_its_operations(name, options, monkeypatch):
    param = sw.ones(3, device="meta", requires_grad=True)
    param.grad = sw.ones_like(param)
    optimizer, execute, traces = getattr(sw.optim, name)([param], **options), Primitive.execute, []

    def traced(primitive, operands, attrs):
        traces[-1].append((primitive.name, list(map(type, operands)), attrs))
        return execute(primitive, operands, attrs)

    monkeypatch.setattr(Primitive, "execute", traced)
    for lr in (0.1, 0.1, 1.0, 0.5, 0.0):
        traces.append([])
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert traces[1] and traces[1:] == [traces[1]] * 4


def test_step_counts_are_numbers_inside_and_tensors_outside():
    problem = Problem(sw, "Adam", {})
    problem.run(2)
    saved = problem.optimizer.state_dict()
    assert saved["state"][0]["step"].shape == ()
    problem.optimizer.load_state_dict(saved)
    assert type(problem.optimizer.state[problem.params[0]]["step"]) is int


def test_copies_keep_state_with_their_own_parameters():
    problem = Problem(sw, "AdamW", {})
    problem.run(1)
    for twin in (copy.deepcopy(problem.optimizer), pickle.loads(pickle.dumps(problem.optimizer))):
        assert twin.state[twin.param_groups[0]["params"][0]]["step"] == 1


def test_hooks_surround_a_step_until_removed():
    problem, seen = Problem(sw, "SGD", {}), []
    with problem.optimizer.register_step_post_hook(lambda *_: seen.append("after")):
        problem.optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
        problem.run(1)
    problem.run(1)
    assert seen == ["before", "after", "before"]


def test_zero_grad_can_keep_the_buffers():
    problem = Problem(sw, "SGD", {})
    problem.run(1)
    grad = problem.params[1].grad
    problem.optimizer.zero_grad(set_to_none=False)
    assert problem.params[1].grad is grad and grad.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("error", "build"),
    [
        (TypeError, lambda optim, p: optim.SGD(p)),
        (TypeError, lambda optim, p: optim.SGD([1.0])),
        (TypeError, lambda optim, p: optim.SGD([{"params": {p}}])),
        (ValueError, lambda optim, p: optim.SGD([])),
        (ValueError, lambda optim, p: optim.SGD([p * 2])),
        (ValueError, lambda optim, p: optim.SGD([p], lr=-1)),
        (ValueError, lambda optim, p: optim.SGD([p], nesterov=True)),
        (ValueError, lambda optim, p: optim.SGD([{"params": p}, {"params": p}])),
        (ValueError, lambda optim, p: optim.Adam([p], betas=(0.9, 1.0))),
        (ValueError, lambda optim, p: optim.Adam([p]).load_state_dict({"param_groups": []})),
    ],
)
@pytest.mark.parametrize("lib", [sw, torch])
def test_bad_arguments(lib, error, build):
    with pytest.raises(error):
        build(lib.optim, lib.ones(2, requires_grad=True))


def muon_problem(lib, **options):
    params = [values(lib, *shape).float().requires_grad_() for shape in [(6, 3), (3, 6)]]
    optimizer = lib.optim.Muon(params, 0.02, **options)

    def step():
        optimizer.zero_grad()
        sum((3 * param).sin().sum() for param in params).backward()
        optimizer.step()

    return step, params, optimizer


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch(options):
    def scenario(lib):
        step, params, optimizer = muon_problem(lib, ns_steps=3, **options)
        for _ in range(3):
            step()
        saved = optimizer.state_dict()
        return params, saved["state"], sorted(saved["param_groups"][0].items())

    assert_as_in_pytorch(scenario, 2e-3)  # It works in bfloat16, and moves by about 0.03.
    with pytest.raises(ValueError, match="only matrices"):
        sw.optim.Muon([sw.ones(3)])


def test_muon_makes_direct_calls():
    (step, params, _), (eager_step, expected, _) = muon_problem(sw), muon_problem(sw)
    compiled = sw.compile(step)
    for _ in range(6):
        compiled(), eager_step()
    sw.testing.assert_close(params, expected, atol=2e-3, rtol=0)
    assert sw.stats(compiled).direct_calls


def test_hooks_on_state_dicts():
    def scenario(lib):
        optimizer, seen = lib.optim.SGD([lib.ones(1)], 0.5), []
        optimizer.register_state_dict_pre_hook(lambda optimizer: seen.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"a": list(saved)})
        optimizer.register_state_dict_post_hook(lambda _, saved: saved.update(b=1), prepend=True)
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved.pop("a")))
        optimizer.register_load_state_dict_post_hook(lambda optimizer: seen.append("loaded"))
        optimizer.load_state_dict(saved := optimizer.state_dict())
        return seen, list(saved)

    assert_as_in_pytorch(scenario)


def test_hooks_on_every_optimizer():
    def scenario(lib):
        hooks, seen = importlib.import_module(f"{lib.__name__}.optim.optimizer"), []
        older = lib.optim.SGD([lib.ones(1)])
        older.register_step_pre_hook(lambda *args: seen.append("own before"))
        older.register_step_post_hook(lambda *args: seen.append("own after"))
        with (
            hooks.register_optimizer_step_pre_hook(lambda x, *args: seen.append(type(x).__name__)),
            hooks.register_optimizer_step_post_hook(lambda *args: seen.append("after")),
        ):
            older.step(), lib.optim.Adam([lib.ones(1)]).step()
        older.step()
        return seen

    assert_as_in_pytorch(scenario)


def test_direct_calls_notice_a_hook_on_every_optimizer():
    problem, seen = Problem(sw, "SGD", {}), []
    step = sw.compile(lambda: problem.optimizer.step(problem.closure))
    for _ in range(5):
        step()
    assert sw.stats(step).direct_calls
    with sw.optim.optimizer.register_optimizer_step_post_hook(lambda *args: seen.append(1)):
        for _ in range(4):
            step()
    step()
    assert len(seen) == 4


def test_pytorchs_module_paths():
    from stridewise.optim.adamw import AdamW
    from stridewise.optim.nadam import NAdam

    assert (AdamW, NAdam) == (sw.optim.AdamW, sw.optim.NAdam)
