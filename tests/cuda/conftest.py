import pytest

from tests.cuda.devices import ORDERS, chosen_gpu

pytest.register_assert_rewrite("tests.cuda.comparing")


@pytest.fixture
def gpu():
    with chosen_gpu():
        yield


@pytest.fixture(params=ORDERS)
def gpu_in_each_order(gpu, request):
    with ORDERS[request.param]():
        yield
