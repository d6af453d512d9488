import dataclasses
import json

import numpy as np
import pytest

from benchmarks.harness import arithmetic, report, suite
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.workloads.inference_workloads import INFERENCE
from benchmarks.workloads.matmul_workloads import PRODUCTS
from benchmarks.workloads.model_workloads import FURTHER_MODELS, MODELS
from benchmarks.workloads.scaling_workloads import ATTENTION, CACHE_WRITES
from stridewise.bench.measures import relative_error
from tests.bench.variants import results_of

BY_NAME = {
    workload.name: workload
    for workload in (*MODELS, *FURTHER_MODELS, *INFERENCE, *ATTENTION, *CACHE_WRITES)
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("workload", BY_NAME.values(), ids=BY_NAME)
@pytest.mark.parametrize("name", [OURS, "torch"])
def test_engines_compute_the_same(name, workload):
    for actual, expected in results_of(name, workload):
        assert len(actual) == len(expected)
        tolerance = getattr(workload, "tolerance", report.TOLERANCE)
        assert max(map(relative_error, actual, expected)) <= tolerance


@pytest.mark.skipif(not ENGINES["jax.jit"].is_installed, reason="needs JAX")
def test_jax_computes_the_same(tmp_path):
    arguments = ["--sizes=tiny", "--engines=jax.jit", "--rounds=1", f"--output={tmp_path}"]
    suite.main("models", MODELS, "", arguments=arguments)
    rows = json.loads((tmp_path / "models.json").read_text())["rows"]
    assert len(rows) == len(MODELS)
    assert all(row["engines"]["jax.jit"]["error"] <= report.TOLERANCE for row in rows)


@pytest.mark.parametrize("name", ["mlp_training", "block_training"])
def test_a_missed_step_would_show(name):
    workload = BY_NAME[name]
    inputs = workload.arrays("tiny")
    before, after = workload.split(inputs)[2].values(), suite.reference(workload, inputs)[1:]
    assert min(map(relative_error, before, after)) > 2 * report.TOLERANCE


@pytest.mark.parametrize(
    "name", ["mlp_training", "small_cnn", "unrolled_lstm", "mobilenet_v2", "unet"]
)
def test_flops_are_counted_as_pytorch_counts_them(name):
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    workload = BY_NAME[name]
    call = ENGINES["torch"].bind(workload, workload.arrays("tiny"), {})
    with counter:
        call()
    assert workload.flops(workload.arrays("tiny")) == counter.get_total_flops()


def test_causal_attention_counts_only_the_keys_that_it_sees():
    workload = dataclasses.replace(BY_NAME["block_inference"], dimensions={"own": (1, 3, 4, 2)})
    linear, attention = 3 * 12 * 4**2, 2 * 4 * (1 + 2 + 3)
    assert workload.flops(workload.arrays("own")) == 2 * (linear + attention)


def test_there_are_thirty_products():
    assert sum(len(each.dimensions) for each in PRODUCTS) == 30


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: product.name)
def test_products_keep_their_layouts_and_types(product):
    product = dataclasses.replace(product, dimensions={"own": (3, 5, 7)})
    arrays = product.arrays("own")
    multiply, (a, b) = product.bind(np, arrays)
    assert (a.shape, b.shape, product.flops(arrays)) == ((3, 5), (5, 7), 210)
    assert (a.flags.f_contiguous, b.flags.f_contiguous) == product.transposed
    (expected,) = suite.reference(product, arrays)
    assert expected.dtype == product.dtype
    assert relative_error(multiply(a, b), expected) < 100 * np.finfo(product.dtype).eps


def test_a_run_takes_dimensions_and_names_its_losses(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(arithmetic, "STEPS", 100)
    arguments = "--workloads odd --dimensions 3 5 7 --engines compiled numpy --rounds 1 --output"
    suite.main("matmul", PRODUCTS, "", arguments=[*arguments.split(), str(tmp_path)])
    (row,) = json.loads((tmp_path / "matmul.json").read_text())["rows"]
    assert (row["size"], row["flops"]) == ("3x5x7", 210)
    assert "GFLOP/s" in capsys.readouterr().out
    row["engines"][OURS]["seconds"] = 2 * row["engines"]["numpy"]["seconds"]
    assert "LOSS: odd (3x5x7), 0.50x" in report.save(tmp_path / "again", [row])


def test_a_wrong_number_of_dimensions_is_refused(capsys):
    with pytest.raises(SystemExit):
        suite.main("models", MODELS, "", arguments=["--workloads=block_token", "--dimensions=3"])
    assert "block_token takes 4 dimensions" in capsys.readouterr().err
