import pickle

import pytest

import stridewise as sw
from tests.compiled import assert_steps_agree, noise
from tests.nn.oracle import assert_as_in_pytorch, values

AVERAGES = [
    lambda swa: {},
    lambda swa: {"avg_fn": swa.get_swa_avg_fn(), "use_buffers": True},
    lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.7)},
    lambda swa: {"multi_avg_fn": swa.get_swa_multi_avg_fn()},
    lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
    lambda swa: {"avg_fn": lambda average, value, count: average + value * count},
]


@pytest.mark.parametrize("options", AVERAGES)
def test_averaging_follows_pytorch(options):
    def scenario(lib):
        swa, model = lib.optim.swa_utils, lib.nn.BatchNorm1d(3).double()
        averaged = swa.AveragedModel(model, **options(swa))
        batches = [values(lib, 4, 3, seed=seed) for seed in range(4)]
        for batch in batches:
            model(batch)
            model.weight.data.add_(batch[0])
            averaged.update_parameters(model)
        state = {key: each.clone() for key, each in averaged.state_dict().items()}
        swa.update_bn([(batch, None) for batch in batches], averaged.eval())
        return state, averaged(batches[0]), averaged.module.momentum

    assert_as_in_pytorch(scenario, 1e-7)  # PyTorch has `1 / count` in float32.


def test_a_compiled_update_is_one_graph():
    def prepare():
        model, swa = sw.nn.BatchNorm1d(3), sw.optim.swa_utils
        averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
        averaged = pickle.loads(pickle.dumps(averaged))

        def run(step):
            model.weight.data.add_(noise(3))
            return step(), dict(averaged.state_dict())

        return lambda: averaged.update_parameters(model), run

    assert assert_steps_agree(prepare)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about call order.
@pytest.mark.parametrize("options", [(4, "cos"), (3, "linear"), (0, "cos")])
def test_the_schedule_follows_pytorch(options):
    def scenario(lib):
        optimizer = lib.optim.SGD([{"params": lib.ones(1), "lr": lr} for lr in (0.1, 0.5)])
        schedule = lib.optim.swa_utils.SWALR(optimizer, [0.3, 0.05], *options)
        return [(schedule.get_last_lr(), schedule.step()) for _ in range(7)]

    assert_as_in_pytorch(scenario)
