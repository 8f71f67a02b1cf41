"""The calibration samples in two parts: one to fit on, and one to judge on."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data.samples import Samples
from armc.ir.graph import Node, Step
from armc.ir.module import Module
from armc.ir.walk import walk
from armc.quantization.simulator import Batches, in_float

MIN_SAMPLES = 16
_BLOCKS = 16
_ELEMENTS = 2**27  # of all the tensors of all the rows, which sets the time of a trial
_FEWEST_ROWS, _MOST_ROWS = 64, 768


def split(samples: Samples, *, has_state: bool) -> tuple[Samples, Samples]:
    """Neighbours stay together, as they may be windows of one recording. Labelled samples may be sorted by class."""
    if (count := len(samples)) < MIN_SAMPLES:
        raise ArmcError(
            f"--minimize and --plan need {MIN_SAMPLES} calibration samples or more, half to fit on and half to judge "
            f"on, and there {'is' if count == 1 else 'are'} {count}: give more with --calibration"
        )
    if not has_state:
        size = 1 if samples.is_labelled else count // _BLOCKS
        runs = [range(start, min(start + size, count)) for start in range(0, count, size)]
    elif max(map(len, runs := samples.sequences)) > 3 * count // 4:
        runs = [range(count // 2), range(count // 2, count)]
    parts: tuple[list[int], list[int]] = ([], [])
    for run in runs:
        min(parts, key=len).extend(run)
    return samples.select(parts[0]), samples.select(parts[1])


class FittingSet:
    """Rows of inputs for each method's graph. State is an input like any other, with the float model's values."""

    def __init__(self, module: Module, samples: Samples) -> None:
        count = min(max(_ELEMENTS // sum(x.size for x in module.nodes() if x.inputs), _FEWEST_ROWS), _MOST_ROWS)
        if not module.states and len(samples) > count:
            samples = samples.select(n * len(samples) // count for n in range(count))
        seen = defaultdict[Node, list[Tensor]](list)

        def keep_inputs(node: Node, operands: list[Tensor]) -> Tensor:
            seen[node] += [] if node.inputs else operands
            return in_float(node, operands)

        Batches(module, samples, 4 * count).run(module, keep_inputs)
        self.count, self.real = count, min(len(samples), count)
        self.inputs: dict[str, list[Tensor]] = {}
        random = torch.Generator().manual_seed(0)
        for method in (method for method in module.methods if method.graph.inputs):
            if all(seen[x] for x in method.graph.inputs):
                columns = [torch.cat(seen[x]) for x in method.graph.inputs]
                chosen = torch.randperm(len(columns[0]), generator=random)[:count]
                columns = [column[chosen] for column in columns]
                self.inputs[method.name] = columns if module.states else _filled_up(columns, count, random)

    def run(self, module: Module, step: Step) -> None:
        """All the rows at once, one node after the other."""
        for method in (method for method in module.methods if method.name in self.inputs):
            walk(method.graph, self.inputs[method.name], step, len(self.inputs[method.name][0]))

    def chunks(self, size: int, most: int) -> Iterator[tuple[str, list[Tensor]]]:
        for name, columns in self.inputs.items():
            for start in range(0, len(columns[0]), size)[:most]:
                yield name, [column[start : start + size] for column in columns]


def _filled_up(columns: list[Tensor], count: int, random: torch.Generator) -> list[Tensor]:
    """With blends of two samples, which need no labels. Shifts would do harm where an axis is no place or time."""
    real = len(columns[0])
    if real >= count or not all(column.is_floating_point() for column in columns):
        return columns
    firsts, seconds = torch.arange(count - real) % real, torch.randint(real, (count - real,), generator=random)
    shares = torch.rand(count - real, generator=random) / 2
    return [torch.cat([x, x[firsts].lerp(x[seconds], shares.reshape(-1, *[1] * (x.dim() - 1)))]) for x in columns]
