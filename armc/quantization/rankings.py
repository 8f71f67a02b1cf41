"""Where scores nearly tie, rounding swaps the rows that topk chooses, and each row then seems to be ruined.

So the simulator takes the float model's rows, and the scores are judged on their own.
"""

from collections import defaultdict

from torch import Tensor

from armc.ir.graph import Node, Step


def is_ranking(node: Node) -> bool:
    return node.op.leaves_ties_open and not node.is_float


class Rankings:
    """Of one run over some samples."""

    def __init__(self) -> None:
        self._indices = defaultdict[str, list[Tensor]](list)

    def recording(self, step: Step) -> Step:
        def record(node: Node, operands: list[Tensor]) -> Tensor:
            result = step(node, operands)
            if is_ranking(node):
                self._indices[node.name].append(result)
            return result

        return record

    def replaying(self, step: Step) -> Step:
        remaining = {name: iter(results) for name, results in self._indices.items()}

        def replay(node: Node, operands: list[Tensor]) -> Tensor:
            result = step(node, operands)
            recorded = next(remaining[node.name], result) if node.name in remaining else result
            return recorded if recorded.shape == result.shape else result  # other samples may have taken its branch

        return replay
