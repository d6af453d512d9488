import pytest

from tests.distributions.oracle import torch


@pytest.fixture(autouse=True)
def validating_oracle():
    """An earlier test may have used `torch.compile`, which turns these checks off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)
