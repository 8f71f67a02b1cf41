import pytest

from tests.pipeline.random_graphs import TARGETS, check


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("target", TARGETS)
def test_random_graph(seed, target):
    check(seed, target)
