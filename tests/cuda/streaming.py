"""A pytest plugin for `make gpu-check`, which hears of each test at once and not in a summary."""

import os

import pytest

import stridewise as torch
from benchmarks.harness.gpu_parts import send


class Reporter:
    """Runs in the process that hands out the tests."""

    def pytest_xdist_node_collection_finished(self, ids):
        send(collected=len(ids))

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        send(test=nodeid, outcome="unfinished")

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            why = report.longrepr[2] if type(report.longrepr) is tuple else report.longreprtext
            send(test=report.nodeid, outcome=report.outcome, why=why)
        elif report.when == "call":
            send(test=report.nodeid, outcome="passed")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return report.outcome * (report.when == "call" or not report.passed), "", ""  # No dots.


class Worker:
    def pytest_runtest_logfinish(self):
        """After a fault in a kernel, all CUDA calls of a process fail. xdist starts another."""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def pytest_configure(config):
    config.pluginmanager.register(Worker() if hasattr(config, "workerinput") else Reporter())
