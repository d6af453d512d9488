"""A pytest plugin: `make test` runs a sample of each long sweep, and `make test-all` every case."""

import collections
import random

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test` leaves it to `make test-all`")
    config.addinivalue_line("markers", "sweep(one_in): all but a seeded sample of cases are slow")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    sweeps = collections.defaultdict(list)
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            sweeps[item.path, item.originalname, sweep.kwargs["one_in"]].append(item)
    for (_, name, one_in), cases in sweeps.items():
        random.Random(name).shuffle(cases)
        for case in {*cases}.difference(cases[::one_in]):
            case.add_marker("slow")
