"""Comparing CUDA with eager mode on the CPU."""

import numpy as np

import stridewise as torch
from benchmarks.workloads.model_workloads import MODELS
from benchmarks.workloads.training_workloads import TRAINING
from stridewise.bench.measures import relative_error
from stridewise.bench.workloads import FIXED, KERNELS
from tests.compiled import assert_same
from tests.cuda.devices import ORDERS, moved

WORKLOADS = {workload.name: workload for workload in (*KERNELS, *TRAINING, *MODELS)}


def tensors_of(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def assert_as_on_cpu(function, *args, exact=False, callee=None):
    """The results, and what becomes of the arguments, in each order of threads."""
    callee = callee or torch.compile(function)

    def observe(run, device):
        copies = moved(args, device)
        torch.manual_seed(0)
        returned = tensors_of(run(*copies))
        assert {each.device.type for each in returned} == {device}
        return [each.cpu() for each in returned], moved(copies, "cpu")

    expected = observe(function, "cpu")
    for order in ORDERS.values():
        with order():
            assert_same(observe(callee, "cuda"), expected, exact)


def assert_workload_matches(workload, arrays, calls=2, tolerance=2e-4):
    """Compiled, over several calls that take turns at the orders; and eager, for the first."""

    def results(device, wrap, count):
        with torch.device(device):
            function, arguments = workload.bind(torch, arrays)
        function, seen, orders = wrap(function), [], list(ORDERS.values())
        for call in range(count):
            with orders[call % len(orders)]():
                seen += [np.array(x.numpy(force=True)) for x in tensors_of(function(*arguments))]
        return seen

    expected = results("cpu", lambda function: function, calls)
    for got in (results("cuda", torch.compile, calls), results("cuda", lambda f: f, 1)):
        assert got and max(map(relative_error, got, expected)) < tolerance


def least_size(workload):
    return FIXED if FIXED in workload.dimensions else "tiny"
