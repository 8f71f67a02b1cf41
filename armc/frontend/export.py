"""Export: the model as a functional ATen graph with static shapes."""

import contextlib
import dataclasses
import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from armc.core.errors import ArmcError
from armc.core.torch_private import (
    OpOverload,
    plain_transformers,
    pytree,
    recording_frames,
    schema,
)
from armc.frontend.assignments import assignments_as_writes
from armc.frontend.export_errors import explained
from armc.frontend.functional import functionalized, is_flow
from armc.frontend.model import Example, Model, user_code, working_copy
from armc.frontend.sizes import SizeGuard, check_traced_sizes
from armc.options import MAX_TENSOR_ELEMENTS

MAX_WEIGHTS = 2**29


@dataclass
class Exported:
    programs: dict[str, ExportedProgram]  # by the name of the method
    module: nn.Module  # never run itself: `Reference` runs copies of it
    model: Model

    @property
    def is_quantized(self) -> bool:
        targets = (node.target for program in self.programs.values() for node in program.graph.nodes)
        return any(getattr(target, "namespace", "") == "quantized_decomposed" for target in targets)

    def as_text(self) -> str:
        return "\n".join(f"{name}: {program.graph}" for name, program in self.programs.items())


class Entry(nn.Module):
    """torch.export traces `forward` alone. The paths in such a program begin with `paths.WRAPPER_PREFIX`."""

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.armc_model = module
        self.forward = _method(module, method)


def _method(module: nn.Module, name: str) -> Callable[..., Any]:
    """Calling a module runs its hooks too."""
    return module if name == "forward" else getattr(module, name)


class Reference:
    """The user's float model on flat lists of tensors, with state of its own."""

    def __init__(self, module: nn.Module, model: Model) -> None:
        self.model, self.module = model, working_copy(module)

    def __call__(self, method: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        supply, example = (tensor.clone() for tensor in tensors), self.model.examples[method]
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(supply), (example.args, example.kwargs))
        doing = f"{_subject(method)} failed on its inputs"
        with user_code(doing, self.model.folder), torch.no_grad(), plain_transformers(), _eager_control_flow():
            result = _method(self.module, method)(*args, **kwargs)
        _register_containers(result)
        leaves = (
            torch.as_tensor(leaf) for leaf in pytree.tree_leaves(result) if isinstance(leaf, (Tensor, int, float))
        )
        return [(leaf.float() if leaf.is_floating_point() else leaf).clone() for leaf in leaves]


def _eager_control_flow() -> contextlib.AbstractContextManager[None]:
    """Outside a trace, torch.cond compiles its branches anew for each copy of a module."""
    return torch.compiler.set_stance("force_eager")


def _subject(method: str) -> str:
    return "the model" if method == "forward" else f"the method {method}"


def _register_containers(value: Any) -> None:
    """torch.export flattens only the dataclasses that it has been told of."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            torch.export.register_dataclass(
                type(leaf), serialized_type_name=f"{type(leaf).__qualname__}.{id(type(leaf))}"
            )
            _register_containers(leaf)


def export(model: Model) -> Exported:
    for example in model.examples.values():
        _register_containers((example.args, example.kwargs))
        _check_inputs(example)
    module = model.module.module(check_guards=False) if isinstance(model.module, ExportedProgram) else model.module
    _check_weights(module)
    was_training = isinstance(model.module, ExportedProgram) and _leave_training_mode(module)
    saved = model.module if isinstance(model.module, ExportedProgram) and not was_training else None
    # A run in plain PyTorch gives clearer errors than a trace, and shows what the model returns.
    reference = Reference(module, model)
    with SizeGuard(model.folder):
        for name, example in model.examples.items():
            reference(name, example.tensors)
    if saved and _is_plain(saved, model.examples["forward"]):
        programs = {"forward": saved}
    else:
        programs = {name: _trace(working_copy(module), name, model) for name in model.examples}
    for name, program in programs.items():
        check_traced_sizes(program.graph_module, model.folder)
        with explained(f"the in-place operations of {_subject(name)}", model.folder), torch.no_grad():
            programs[name] = functionalized(program, model.folder)
    return Exported(programs, module, model)


def _leave_training_mode(module: Any) -> bool:
    """A saved program has no eval(), so its dropout and batch norm are switched off in the graph."""
    changed = False
    for node in list(module.graph.nodes):
        name = schema(node.target).name.partition("::")[2] if isinstance(node.target, OpOverload) else ""
        flag = None  # the place of its argument `training`
        if name.rstrip("_").endswith("dropout"):
            flag = 2
        elif name == "batch_norm" and node.args[3]:
            flag = 5
        if flag and node.args[flag]:
            node.update_arg(flag, False)
            changed = True
        is_counter = name == "add_" and "num_batches_tracked" in str(node.args[0])
        if (is_counter and not node.users) or name == "_assert_tensor_metadata":  # which half precision would fail
            module.graph.erase_node(node)
    module.recompile()
    return changed


def _is_plain(program: ExportedProgram, example: Example) -> bool:
    """Whether a saved program can be used as it is: in float32, and for these very shapes."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    inputs = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    same_shapes = [str(x.shape) for x in inputs if isinstance(x, Tensor)] == [str(x.shape) for x in example.tensors]
    return same_shapes and all(
        getattr(x, "dtype", None) not in (torch.float16, torch.bfloat16) for x in values.values()
    )


def _check_inputs(example: Example) -> None:
    for leaf in example.tensors:
        if not 0 < leaf.numel() <= MAX_TENSOR_ELEMENTS:
            raise ArmcError(f"an example input has {leaf.numel():,} elements; armc takes 1 to {MAX_TENSOR_ELEMENTS:,}")
        if leaf.is_complex():
            raise ArmcError("an example input is complex: pass its real and imaginary parts as floats")


def _check_weights(module: nn.Module) -> None:
    attributes = (value for each in module.modules() for value in vars(each).values() if isinstance(value, Tensor))
    count = sum(tensor.numel() for tensor in {*module.parameters(), *module.buffers(), *attributes})
    if count > MAX_WEIGHTS:
        raise ArmcError(f"the model has {count:,} weights, and armc takes {MAX_WEIGHTS:,} at the most")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point() and not tensor.is_meta and not bool(tensor.detach().float().sum().isfinite()):
            if bool(tensor.isnan().any()):
                raise ArmcError(f"{name} holds NaN in {int(tensor.isnan().sum())} of its {tensor.numel()} values")
            if isinstance(tensor, nn.Parameter) and bool(tensor.isinf().any()):
                raise ArmcError(f"{name} holds an infinite value")


def _model_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """torch 2.15 records only frames that are named `forward`, and the user's line may be in a helper."""
    library = os.path.dirname(torch.__file__) + os.sep
    inside = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
    return traceback.StackSummary.from_list([frame for frame in inside if not frame.filename.startswith(library)])


def _trace(module: nn.Module, method: str, model: Model) -> ExportedProgram:
    example, module = model.examples[method], module if method == "forward" else Entry(module, method)
    # Two inputs that are one object would be traced as one.
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (example.args, example.kwargs))
    buffers = {buffer.data_ptr() for buffer in module.buffers()}
    with (
        explained(_subject(method), model.folder),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        recording_frames(_model_frames),
        plain_transformers(),
    ):
        with assignments_as_writes(module) as assigned:
            program = torch.export.export(module, args, kwargs, strict=False)
        # Only a strict export sees that a StaticCache's tensors are the module's buffers, and names a branch's layers.
        lifted = (value for name, value in program.constants.items() if "lifted_tensor" in name)
        if any(isinstance(value, Tensor) and value.data_ptr() in buffers for value in lifted):
            return torch.export.export(module, args, kwargs, strict=True)
        if any(map(is_flow, program.graph.nodes)) and not assigned:
            with contextlib.suppress(Exception):  # it takes less of Python
                return torch.export.export(module, args, kwargs, strict=True)
        return program
