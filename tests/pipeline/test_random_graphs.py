import pytest

from armc.targets import TARGETS as ALL_TARGETS
from tests.pipeline.random_graphs import TARGETS, RandomGraph, check
from tests.support import build


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("target", TARGETS)
def test_random_graph(seed, target):
    check(seed, target)


@pytest.mark.parametrize("seed", range(22))
def test_a_longer_graph_runs_on_each_size_of_npu_with_no_repair(seed):
    graph, npus = RandomGraph(seed, length=10), [each.name for each in ALL_TARGETS if each.npu]
    built = build(graph, graph.shapes, npus[seed % 11], int16=seed > 10, calibrations=4)
    assert built.method.fully_delegated and not any("barrier" in name for name in built.method.rewrites)
