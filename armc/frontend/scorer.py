"""Which outputs hold classes, and which one the labels score. Verification and the searches all ask here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from armc.core.errors import UsageError
from armc.data import sampling
from armc.data.folders import listed
from armc.data.samples import Samples
from armc.data.scores import Outputs, class_axis
from armc.data.slots import describe
from armc.data.tasks import OwnMetric, Task, TopOne, Unscorable
from armc.frontend.model import Model
from armc.ir.graph import Node
from armc.ir.module import Method, Module, Port

_EXAMPLES = 32
_LEAST_SIGNAL = 64  # values of an output with an input's shape, from which it is taken for that input, cleaned up


@dataclass(frozen=True)
class Scorer:
    """For one method. Axes are those of the model's own layout."""

    class_axes: list[int | None]  # of each output
    task: Task | None = None
    why_no_task: str = ""
    warnings: list[str] = field(default_factory=list)


def scorer_for(model: Model, module: Module, method: Method, samples: Samples, *, are_tests: bool) -> Scorer:
    """`module` is still in float."""
    pairs = list(zip(method.outputs, method.graph.outputs, strict=False))
    examples = [port.in_model_layout(node.example) for port, node in pairs]
    axes = [_class_axis(method, port, node) for port, node in pairs]
    own = samples.of(method.name)
    if not own.is_labelled or not len(own):
        has_some = any(label is not None for label in own.labels)
        return Scorer(axes, None, "only some of the samples have labels" if has_some else "the samples have no labels")
    if model.metric:
        return Scorer(axes, OwnMetric(model.metric, [port.name for port in method.outputs], model.folder))
    choices = [_axes_for_labels(*each) for each in zip(method.outputs, examples, axes, strict=True)]
    try:
        task = TopOne.fitting(examples, choices, own.labels, lambda: _some_outputs(module, method, samples))
        warnings = list(_folder_warnings(task, samples.classes, are_tests))
    except Unscorable as reason:
        return Scorer(axes, None, str(reason))
    for at, port in enumerate(method.outputs):
        if at == task.output:
            axes[at] = task.axis
        elif port.format.classes is None and not _softmax_axes(examples[at]):  # such as a box beside the classes
            axes[at] = None
    return Scorer(axes, replace(task, names=samples.classes), warnings=warnings)


def _class_axis(method: Method, port: Port, node: Node) -> int | None:
    """The one that the format names, or else the one that a softmax or the last layer's channels lie along."""
    example = port.in_model_layout(node.example)
    shape = tuple(example.shape)
    if port.format.classes == "none" or not node.is_float:
        return None
    if isinstance(port.format.classes, int):
        if not -len(shape) <= port.format.classes < len(shape) or shape[port.format.classes] < 2:
            raise UsageError(
                f"--output-format: {port.name} is {describe(shape, node.dtype)}, so its axis {port.format.classes} "
                "holds no classes"
            )
        return port.format.classes % len(shape)
    usual, softmax_axes = class_axis(shape), _softmax_axes(example)
    if softmax_axes:
        return usual if usual in softmax_axes else softmax_axes[0]
    is_like_an_input = any(each.slot and each.slot.shape == shape for each in method.inputs)
    if usual is None or (is_like_an_input and node.size > _LEAST_SIGNAL):
        return None
    widths = _widths_of_last_layers(node)
    matching = [axis for axis in (usual, *range(1, len(shape))) if shape[axis] > 1 and shape[axis] in widths]
    if matching:
        return matching[0]
    is_part_of_a_layer = shape[usual] == node.size and node.size <= sum(widths)
    return usual if is_part_of_a_layer or not widths else None


def _softmax_axes(example: Tensor) -> list[int]:
    """Those along which it holds probabilities, or their logarithms."""
    if not example.is_floating_point():
        return []
    shares = example if example.min() >= 0 else example.exp()
    axes = range(example.dim() - 1, -1, -1)
    return [axis for axis in axes if example.shape[axis] > 1 and (shares.sum(axis) - 1).abs().max() < 1e-4]


def _widths_of_last_layers(output: Node) -> set[int]:
    widths, seen, waiting = set(), {output}, [output]
    while waiting:
        node = waiting.pop()
        if node.inputs and node.op.products(node):
            widths.add(node.shape[-1])
        else:
            waiting += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
    return widths


def _axes_for_labels(port: Port, example: Tensor, likeliest: int | None) -> list[int]:
    """Labels may show that another axis holds the classes, unless the format has settled it."""
    axes = [likeliest]
    if port.format.classes is None and example.is_floating_point():
        axes += [class_axis(example.shape), *range(1, example.dim())]
    return [axis for axis in axes if axis is not None and example.shape[axis] > 1]


def _some_outputs(module: Module, method: Method, samples: Samples) -> Iterator[Outputs]:
    some = sampling.spread(samples, _EXAMPLES * (16 if module.states else 1), has_state=bool(module.states))
    for sample, outputs in zip(some, module.run(some), strict=True):
        if module.method_for(sample) is method:
            yield outputs


def _folder_warnings(task: TopOne, folders: Sequence[str], are_tests: bool) -> Iterator[str]:
    if not folders or task.classes is None:
        return
    if len(folders) != task.classes:
        reason = f"the samples name {len(folders)} classes ({listed(folders)}), and the model has {task.classes}"
        if not are_tests:  # the subfolders of calibration samples may as well be days or devices
            raise Unscorable(reason)
        yield f"{reason}, so top-1 may be wrong: add an empty subfolder for each other class, or list all in label="
    elif all(map(str.isdecimal, folders)) and list(folders) != sorted(folders, key=int):
        at = next(at for at, name in enumerate(sorted(folders, key=int)) if name != folders[at])
        yield (
            f"the subfolder {folders[at]} is class {at}, since names sort as text, as in torchvision's "
            "ImageFolder. If they are the classes' numbers, pad them with zeros."
        )
