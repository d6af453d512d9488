import copy

import numpy as np
import pytest

import stridewise as sw
from tests.compiled import assert_steps_agree

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about call order.

CYCLE = {"base_lr": 0.1, "max_lr": 1, "step_size_up": 2}
SIMPLE = [
    ("LambdaLR", {"lr_lambda": [lambda e: 1 / (1 + e), lambda e: 0.9**e]}),
    ("MultiplicativeLR", {"lr_lambda": lambda e: 0.95}),
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("MultiStepLR", {"milestones": [0, 2, 9, 9], "gamma": 0.5}),
    ("ConstantLR", {"total_iters": 9}),
    ("LinearLR", {"start_factor": 0.1, "end_factor": 0.7, "total_iters": 11}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("PolynomialLR", {"total_iters": 12, "power": 2.0}),
    ("CosineAnnealingLR", {"T_max": 6, "eta_min": 0.001}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.001}),
    ("CosineAnnealingWarmRestarts", {"T_0": 7}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": [1, 2], "step_size_up": 3, "mode": "triangular2"}),
    ("CyclicLR", {**CYCLE, "step_size_down": 5, "mode": "exp_range", "gamma": 0.9}),
    ("CyclicLR", {**CYCLE, "scale_fn": lambda cycle: 1 / cycle, "cycle_momentum": False}),
    ("OneCycleLR", {"max_lr": [1, 2], "total_steps": 25}),
    (
        "OneCycleLR",
        {"max_lr": 1, "total_steps": 25, "three_phase": True, "anneal_strategy": "linear"},
    ),
]


def simple(name, options):
    return lambda module, optimizer: getattr(module, name)(optimizer, **options)


def sequential(module, optimizer):
    warm_up = module.LinearLR(optimizer, 0.1, total_iters=4)
    later = [module.CosineAnnealingLR(optimizer, 8), module.ConstantLR(optimizer, 0.5, 3)]
    return module.SequentialLR(optimizer, [warm_up, *later], [4, 10])


def chained(module, optimizer):
    parts = [module.ConstantLR(optimizer, 0.5, 3), module.ExponentialLR(optimizer, 0.9)]
    return module.ChainedScheduler([*parts, module.CosineAnnealingLR(optimizer, 30)])


BUILDERS = [*[simple(*each) for each in SIMPLE], sequential, chained]


def build(lib, builder, name="SGD"):
    groups = [{"params": lib.ones(1, requires_grad=True), "lr": lr} for lr in (0.1, 0.5)]
    return builder(lib.optim.lr_scheduler, getattr(lib.optim, name)(groups))


def trajectory(scheduler, arguments):
    rows = []
    for each in arguments:
        groups = scheduler.optimizer.param_groups
        assert scheduler.get_last_lr() == [group["lr"] for group in groups]
        rows.append([(g["lr"], g["betas"][0] if "betas" in g else g["momentum"]) for g in groups])
        scheduler.step(*each)
    return rows


def assert_same(run):
    np.testing.assert_allclose(run(sw), run(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_follows_pytorch(builder, optimizer):
    assert_same(lambda lib: trajectory(build(lib, builder, optimizer), [()] * 24))


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.sweep(one_in=3)
def test_a_compiled_step_follows_the_schedule(builder, name, is_inside):
    def prepare():
        scheduler = build(sw, builder, name)
        optimizer = scheduler.optimizer
        params = [group["params"][0] for group in optimizer.param_groups]

        def step():
            optimizer.zero_grad()
            (params[0] * 2 + params[1] * 3).sum().backward()
            optimizer.step()
            if is_inside:
                scheduler.step()

        def run(step):
            step()
            if not is_inside:
                scheduler.step()
            return params, optimizer.state_dict(), scheduler.get_last_lr()

        return step, run

    assert_steps_agree(prepare, calls=14)


@pytest.mark.parametrize(("name", "options"), SIMPLE)
def test_jumps_to_an_epoch(name, options):
    epochs = [(3,), (10,), (1,), (2.5 if "Restarts" in name else 2,), (20,), (0,)]
    assert_same(lambda lib: trajectory(build(lib, simple(name, options)), epochs))


@pytest.mark.parametrize(("name", "options"), SIMPLE)
def test_resumes_from_last_epoch(name, options):
    def run(lib):
        first = build(lib, simple(name, options))
        trajectory(first, [()] * 2)
        return trajectory(type(first)(first.optimizer, **options, last_epoch=1), [()] * 12)

    assert_same(run)


@pytest.mark.parametrize("builder", BUILDERS)
def test_resumes_from_a_state_dict(builder):
    first, second = build(sw, builder), build(sw, builder)
    trajectory(first, [()] * 7)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert trajectory(second, [()] * 9) == trajectory(first, [()] * 9)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_reduces_on_a_plateau(mode, threshold_mode):
    options = {"factor": 0.5, "patience": 1, "threshold": 0.1, "cooldown": 2, "min_lr": [0.02, 0]}
    options |= {"mode": mode, "threshold_mode": threshold_mode}
    metrics = np.random.default_rng(0).normal(size=(40, 1)).cumsum(0)
    assert_same(lambda lib: trajectory(build(lib, simple("ReduceLROnPlateau", options)), metrics))


def test_a_tensor_rate_is_updated_in_place():
    rate = sw.tensor(0.5)
    optimizer = sw.optim.Adam([sw.ones(1, requires_grad=True)], lr=rate)
    sw.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.25


def noam(module, optimizer):
    class Noam(module.LRScheduler):
        def step(self):
            super().step()

        def get_lr(self):
            return [rate / (1 + self._step_count) for rate in self.base_lrs]

    return Noam(optimizer)


STAGES = [*BUILDERS[:-2], noam, simple("ConstantLR", {"total_iters": 0})]


def staged(stages, milestones):
    def builder(module, optimizer):
        schedulers = [stage(module, optimizer) for stage in stages]
        return module.SequentialLR(optimizer, schedulers, milestones)

    return builder


@pytest.mark.parametrize("milestones", [[0, 0], [0, 3], [1, 1], [2, 5]])
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_may_have_no_steps(stage, milestones):
    builder = staged([simple("LinearLR", {"start_factor": 0.1}), stage, noam], milestones)
    assert_same(lambda lib: trajectory(build(lib, builder), [()] * 9))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_may_be_a_combination(stage):
    def chain(module, optimizer):
        return module.ChainedScheduler([stage(module, optimizer), noam(module, optimizer)][::-1])

    for inner in (chain, staged([stage, noam], [3]), staged([noam, stage], [0])):
        for builder in (staged([inner, noam], [6]), staged([noam, inner], [0])):
            assert_same(lambda lib: trajectory(build(lib, builder), [()] * 9))  # noqa: B023


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("builder", BUILDERS)
def test_a_schedule_keeps_copies_of_a_tensor_rate(builder, shape):
    def run(lib):
        rates = [lib.full(shape, rate, dtype=lib.float64) for rate in (0.1, 0.5)]
        optimizer = lib.optim.SGD([{"params": lib.ones(1), "lr": rate} for rate in rates])
        scheduler, seen = builder(lib.optim.lr_scheduler, optimizer), []
        for _ in range(12):
            scheduler.step()
            seen += scheduler.get_last_lr()
        assert all(group["lr"] is rate for group, rate in zip(optimizer.param_groups, rates))
        assert {each.shape for each in seen} == {shape}
        return [float(x) for x in (*seen, *[g["initial_lr"] for g in optimizer.param_groups])]

    assert_same(run)
