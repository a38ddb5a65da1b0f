"""`pytest -p simulator.plugin` runs tests on simulated GPUs, and fails any that leaves a fault."""

import pytest

import simulator

simulator.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    simulator.ledger.faults.clear()
    result = yield
    simulator.check()
    return result
