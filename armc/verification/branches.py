"""Which branches each sample takes, and how often: what calibration rests on, and whether the program does the same."""

from collections.abc import Iterator, Sequence

from armc.data import screening
from armc.data.samples import Samples
from armc.facts.report import MethodReport
from armc.ir.flow import Branch, structure
from armc.ir.graph import Node
from armc.ir.module import Module

# A sample that lies close to a threshold may go the other way in any quantized program.
_TOLERATED_SHARE = 0.05


def samples_astray(
    float_module: Module, built_module: Module, samples: Samples, counts: Sequence[Sequence[int]]
) -> dict[str, list[int]]:
    """For each method and branch: the samples on which the program enters it more or less often than the model.

    `counts` holds, for each sample, how often the program entered each branch of its method.
    """
    branches = {
        method.name: [branch for branch, _ in structure(method.graph).branches()] for method in built_module.methods
    }
    astray = {name: [0] * len(own) for name, own in branches.items()}
    if not any(branches.values()):
        return astray
    for index, (expected, actual) in enumerate(zip(float_module.branches_taken(samples), counts, strict=True)):
        name = built_module.method_for(samples[index]).name
        for place, branch in enumerate(branches[name]):
            if actual[place] != expected[branch]:
                astray[name][place] += 1
    return astray


def path_warnings(method: MethodReport) -> Iterator[str]:
    if not method.accuracy:
        return
    samples = method.accuracy.samples
    for branch, count in zip(method.branches, method.accuracy.samples_astray_by_branch, strict=False):
        if branch.name == "false" or count <= _TOLERATED_SHARE * samples:
            continue
        if branch.name == "loop":
            fault = f"the loop at {branch.source} makes another number of iterations"
        else:
            fault = f"the cond at {branch.source} takes another branch"
        yield (
            f"{fault} than in PyTorch on {count:,} of {samples:,} samples. Rounding moves its condition across the "
            "threshold: compute it from integers, or give it more bits with --int16-layer or --cpu-layer."
        )


def branch_sample_warnings(module: Module, samples: Samples) -> Iterator[str]:
    """A branch has the ranges of the samples that take it, so those are held to the checks of a whole model's."""
    blocks = {branch: block for method in module.methods for branch, block in structure(method.graph).branches()}
    if not blocks:
        return
    takers: dict[Branch, list[int]] = {branch: [] for branch in blocks}
    for number, taken in enumerate(module.branches_taken(samples)):
        for branch in taken:
            takers[branch].append(number)
    for branch, numbers in takers.items():
        if not numbers or not any(isinstance(step, Node) and step.is_float for step in blocks[branch].steps):
            continue
        method = module.method_for(samples[numbers[0]]).name
        if len(numbers) < len(samples.numbers_of(method)):  # or else the whole model's warnings say it
            for warning in screening.calibration_warnings(samples.select(numbers).of(method)):
                yield f"of the samples that take {branch}: {warning}"
