import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side

import pytest
import torch

from armc import native


@pytest.fixture(autouse=True, scope="session")
def _shared_helpers():
    with native.helpers():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
