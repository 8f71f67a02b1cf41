"""The calibration samples in two parts: one to fit on, and one to judge on."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.remarks import Remarks
from armc.data import sampling
from armc.data.samples import Samples
from armc.frontend.sample_sets import SampleSets
from armc.ir.flow import structure
from armc.ir.graph import Node, Step
from armc.ir.module import Module
from armc.ir.walk import walk
from armc.quantization.simulator import Batches, in_float

MIN_SAMPLES = 16
FEWEST_TO_JUDGE = MIN_SAMPLES // 2
_MOST_SAMPLES = 4096  # since each is compared with each
_ELEMENTS = 2**27  # of all the tensors of all the rows, which sets the time of a trial
_FEWEST_ROWS, _MOST_ROWS = 64, 768


@dataclass(frozen=True)
class Halves:
    fitted: Samples
    judged: Samples
    unjudged: frozenset[str]  # the nodes that too few of the judging samples run, which must not be compressed
    scenes: int | None = None  # if the samples are near copies of so few that nothing may be compressed


def halves(module: Module, samples: Samples) -> Halves:
    count, has_state = len(samples), bool(module.states)
    if count < MIN_SAMPLES:
        raise ArmcError(
            f"--minimize and --plan need {MIN_SAMPLES} calibration samples or more, half to fit on and half to judge "
            f"on, and there {'is' if count == 1 else 'are'} {count}: give more with --calibration"
        )
    if not has_state:
        samples = sampling.spread(samples, _MOST_SAMPLES, has_state=False)
    tags = branch_tags(module, samples)
    distinct = count if has_state else len(sampling.near_copies(samples))
    fitted, judged = sampling.halve(samples, has_state=has_state, tags=tags)
    if not judged:
        raise ArmcError(
            "--minimize and --plan have no calibration sample left to judge on, since each sequence is the only one "
            "to take some branch or method: give more with --calibration"
        )
    if distinct < FEWEST_TO_JUDGE:  # nothing is fitted, so all may calibrate
        return Halves(samples, samples.select(judged), frozenset(node.name for node in module.nodes()), distinct)
    judges = Counter(tag for at in judged for tag in tags[at])
    unjudged: set[str] = set()
    for method in module.methods:
        if not judges[method.name]:
            unjudged.update(node.name for node in method.graph.nodes())
        for branch, block in structure(method.graph).branches():
            if judges[branch] < FEWEST_TO_JUDGE:
                unjudged.update(step.name for step in block.steps if isinstance(step, Node))
    return Halves(samples.select(fitted), samples.select(judged), frozenset(unjudged))


def with_unfitted_tests(module: Module, samples: SampleSets, remarks: Remarks) -> SampleSets:
    """For verifying what a search chose: the calibration samples that it was fitted on would flatter it."""
    if samples.source == "test":
        return samples
    judged = halves(module, samples.calibration).judged
    remarks.note(f"verified on the {len(judged):,} calibration samples that the weights were not fitted on")
    return replace(samples, tests=judged)


def branch_tags(module: Module, samples: Samples) -> list[sampling.Tags]:
    """For each sample, its method's name and the branches and loops that it enters in the float model."""
    names = [name or module.methods[0].name for name in samples.methods]
    if not any(node.op.is_gate for node in module.nodes()):
        return [frozenset([name]) for name in names]
    return [frozenset([name, *taken]) for name, taken in zip(names, module.branches_taken(samples), strict=True)]


class FittingSet:
    """Rows of inputs for each method's graph. State is an input like any other, with the float model's values."""

    def __init__(self, module: Module, samples: Samples, *, is_brief: bool = False) -> None:
        count = min(max(_ELEMENTS // sum(x.size for x in module.nodes() if x.inputs), _FEWEST_ROWS), _MOST_ROWS)
        if is_brief:
            count //= 2
        calls = 4 * count if module.states else count
        samples = sampling.spread(samples, calls, has_state=bool(module.states), warm_up=module.warm_up_calls)
        seen = defaultdict[Node, list[Tensor]](list)

        def keep_inputs(node: Node, operands: list[Tensor]) -> Tensor:
            if not node.inputs:
                seen[node] += operands
            return in_float(node, operands)

        if module.states:
            Batches(module, samples).run(module, keep_inputs)
        else:
            for _, method, inputs in module.calls(samples):
                for node, value in zip(method.graph.inputs, inputs, strict=True):
                    seen[node].append(value[None])
        self.count = count
        self.real = min(len(sampling.near_copies(samples)), count)  # of the rows: those that tell something new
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
