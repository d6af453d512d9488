import dataclasses
import json

import pytest

import stridewise
from benchmarks.harness import report, suite, worker
from benchmarks.harness.engines import ENGINES, OURS
from benchmarks.workloads.inference_workloads import INFERENCE
from benchmarks.workloads.quantized_workloads import Quantized

BY_NAME = {workload.name: workload for workload in INFERENCE}


def run(workloads, folder, *arguments):
    arguments = ["--sizes=tiny", "--rounds=1", f"--output={folder}", *arguments]
    suite.main("inference", workloads, "", arguments=arguments)
    (path,) = folder.glob("inference*.json")
    return json.loads(path.read_text())["rows"]


@pytest.mark.parametrize(
    ("name", "published"),
    # BERT's is without its pooler.
    [("bert_base", 108_891_648), ("resnet50", 25_557_032), ("mobilenet_v2", 3_504_872)],
)
def test_networks_have_their_published_numbers_of_weights(name, published):
    with stridewise.device("meta"):
        network = BY_NAME[name].network(stridewise, *BY_NAME[name].dimensions["usual"][2:])
    assert sum(weight.numel() for weight in network.parameters()) == published


@pytest.mark.parametrize("workload", INFERENCE[2:], ids=lambda workload: workload.name)
def test_networks_compile_whole(workload):
    found = ENGINES[OURS].inspect(workload, workload.arrays("tiny"))
    assert (found["breaks"], found["fallbacks"]) == (0, 0)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.slow
def test_peers_compute_the_same_and_keep_their_files(name, tmp_path):
    if not ENGINES[name].is_installed:
        pytest.skip(f"needs {name}")
    rows = run(INFERENCE[2:], tmp_path, f"--engines={name}", f"--cache={tmp_path}")
    assert all(row["engines"][name]["error"] <= report.TOLERANCE for row in rows)
    assert len(list(tmp_path.glob("native/unet-*.onnx"))) == 1


@pytest.mark.parametrize("name", ["bert_base", "resnet50"])
def test_only_the_reference_is_left_in_floats(name):
    workload, engine = Quantized(**vars(BY_NAME[name])), ENGINES[OURS]
    inputs = workload.arrays("tiny")
    (options,) = engine.variants(workload)
    actual = engine.to_numpy(engine.bind(workload, inputs, options)())
    error = worker.worst_error(workload, actual, suite.reference(workload, inputs))
    assert report.TOLERANCE < error < 0.05


def test_embeddings_count_only_the_rows_that_are_read():
    few, many = (
        dataclasses.replace(BY_NAME["bert_base"], dimensions={"own": (1, 3, 4, 2, 1, words, 8)})
        for words in (10, 1000)
    )
    assert few.least_bytes(few.arrays("own"), []) == many.least_bytes(many.arrays("own"), [])


def test_the_floor_is_the_longer_of_arithmetic_and_traffic():
    row = {"flops": 60, "flops_ceiling": 10, "least_bytes": 20, "ceiling": 5}
    assert report.floor(row) == 6
    assert report.floor(row | {"ceiling": 2}) == 10
    assert report.floor(row | {"flops_ceiling": None, "ceiling": None}) is None


def test_a_peer_that_is_not_held_to_avx2_counts_in_only_one_ratio():
    seconds = {OURS: 2, "onnxruntime": 1, "openvino": 3}
    engines = {
        name: {"seconds": seconds[name], "is_avx2": name != "onnxruntime"} for name in seconds
    }
    means = report.speedups([{"size": "usual", "avx2": True, "engines": engines}])
    assert (means[report.BEST_PEER], means[report.BEST_HELD_PEER]) == pytest.approx((0.5, 1.5))
