import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side

import pytest
import torch

from armc import native


@pytest.fixture(autouse=True, scope="session")
def _shared_helpers():
    gc.freeze()  # or each collection walks all that torch has loaded
    gc.set_threshold(20_000)
    with native.helpers():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where `.ci/run` has installed everything, a test that skips hides a gap."""
    report = yield
    if report.skipped and os.environ.get("ARMC_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"nothing may skip here: {report.longrepr[2]}"
    return report
