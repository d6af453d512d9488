import pytest

import stridewise as torch
from tests.cuda.devices import IS_REAL, ORDERS, chosen_gpu

pytest.register_assert_rewrite("tests.cuda.comparing")


def pytest_collection_modifyitems(config, items):
    """What does not apply to a real GPU is left out, as there a skip counts as a failure."""
    if IS_REAL:
        marks = ["emulated_only"] + ["two_gpus"] * (torch.cuda.device_count() < 2)
        left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def gpu():
    with chosen_gpu():
        yield


@pytest.fixture(params=ORDERS)
def gpu_in_each_order(gpu, request):
    with ORDERS[request.param]():
        yield
