"""Export: the model as a functional ATen graph with static shapes."""

import contextlib
import dataclasses
import itertools
import os
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from armc.core.errors import ArmcError
from armc.frontend.model import Model, user_code, working_copy
from armc.ops.tracing import functional_form

MAX_WEIGHTS = 2**29
MAX_TENSOR_ELEMENTS = 2**28


@dataclass
class Exported:
    program: ExportedProgram
    module: nn.Module  # never run itself: `Reference` runs copies of it
    model: Model

    @property
    def is_quantized(self) -> bool:
        targets = (node.target for node in self.program.graph.nodes)
        return any(getattr(target, "namespace", "") == "quantized_decomposed" for target in targets)


class Reference:
    """The user's float model on flat lists of tensors, with state of its own."""

    def __init__(self, module: nn.Module, model: Model) -> None:
        self.model, self.module = model, working_copy(module)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        supply = (tensor.clone() for tensor in tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(supply), (self.model.args, self.model.kwargs))
        with user_code("the model failed on its inputs", self.model.folder), torch.no_grad(), _plain_transformers():
            result = self.module(*args, **kwargs)
        _register_containers(result)
        leaves = (
            torch.as_tensor(leaf) for leaf in pytree.tree_leaves(result) if isinstance(leaf, (Tensor, int, float))
        )
        return [(leaf.float() if leaf.is_floating_point() else leaf).clone() for leaf in leaves]


def _register_containers(value: Any) -> None:
    """torch.export flattens only the dataclasses that it has been told of."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            torch.export.register_dataclass(
                type(leaf), serialized_type_name=f"{type(leaf).__qualname__}.{id(type(leaf))}"
            )
            _register_containers(leaf)


def export(model: Model) -> Exported:
    _register_containers((model.args, model.kwargs))
    _check_inputs(model)
    module = model.module.module(check_guards=False) if isinstance(model.module, ExportedProgram) else model.module
    _check_weights(module)
    was_training = isinstance(model.module, ExportedProgram) and _leave_training_mode(module)
    if isinstance(model.module, ExportedProgram) and _is_plain(model.module, model) and not was_training:
        program = model.module
    else:
        # A run in plain PyTorch gives clearer errors than a trace, and shows what the model returns.
        Reference(module, model)(model.tensors)
        program = _trace(working_copy(module), model)
    if _needs_functionalizing(program):
        with user_code("the model's in-place operations could not be traced", model.folder), torch.no_grad():
            program = program.run_decompositions({})
    return Exported(program, module, model)


def _leave_training_mode(module: Any) -> bool:
    """A saved program has no eval(), so its dropout and batch norm are switched off in the graph."""
    changed = False
    for node in list(module.graph.nodes):
        name = getattr(node.target, "_opname", "")
        flag = 2 if name.rstrip("_").endswith("dropout") else 5 if name == "batch_norm" and node.args[3] else None
        if flag and node.args[flag]:
            node.update_arg(flag, False)
            changed = True
        is_counter = name == "add_" and "num_batches_tracked" in str(node.args[0])
        if (is_counter and not node.users) or name == "_assert_tensor_metadata":  # which half precision would trip
            module.graph.erase_node(node)
    module.recompile()
    return changed


def _is_plain(program: ExportedProgram, model: Model) -> bool:
    """Whether a saved program can be used as it is: in float32, and for these very shapes."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    inputs = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    same_shapes = [str(x.shape) for x in inputs if isinstance(x, Tensor)] == [str(x.shape) for x in model.tensors]
    return same_shapes and all(
        getattr(x, "dtype", None) not in (torch.float16, torch.bfloat16) for x in values.values()
    )


def _check_inputs(model: Model) -> None:
    for leaf in model.tensors:
        if not 0 < leaf.numel() <= MAX_TENSOR_ELEMENTS:
            raise ArmcError(f"an example input has {leaf.numel():,} elements; armc takes 1 to {MAX_TENSOR_ELEMENTS:,}")
        if leaf.is_complex():
            raise ArmcError("an example input is complex: pass its real and imaginary parts as floats")


def _check_weights(module: nn.Module) -> None:
    if (count := sum(tensor.numel() for tensor in module.parameters())) > MAX_WEIGHTS:
        raise ArmcError(f"the model has {count:,} weights, and armc takes {MAX_WEIGHTS:,} at the most")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point() and not tensor.is_meta and not bool(tensor.detach().float().sum().isfinite()):
            if bool(tensor.isnan().any()):
                raise ArmcError(f"{name} holds NaN in {int(tensor.isnan().sum())} of its {tensor.numel()} values")
            if isinstance(tensor, nn.Parameter) and bool(tensor.isinf().any()):
                raise ArmcError(f"{name} holds an infinite value")


@contextlib.contextmanager
def _whole_stack_traces() -> Iterator[None]:
    """torch 2.15 records only frames that are named `forward`, and the user's line may be in a helper."""
    library = os.path.dirname(torch.__file__) + os.sep

    def own_frames(_: object, stack: traceback.StackSummary) -> traceback.StackSummary:
        inside = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
        return traceback.StackSummary.from_list([frame for frame in inside if not frame.filename.startswith(library)])

    with mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", own_frames):
        yield


@contextlib.contextmanager
def _plain_transformers() -> Iterator[None]:
    """nn.Transformer's shortcuts zero the padded rows, and read the mask's values, which a trace cannot."""
    with (
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint=None, *__: hint is True),
    ):
        yield


def _trace(module: nn.Module, model: Model) -> ExportedProgram:
    # Two inputs that are one object would be traced as one.
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (model.args, model.kwargs))
    try:
        with user_code("torch.export could not trace the model", model.folder), torch.no_grad():
            with warnings.catch_warnings(action="ignore"), _whole_stack_traces(), _plain_transformers():
                program = torch.export.export(module, args, kwargs, strict=False)
            # Only a strict export sees that a StaticCache's tensors are the module's buffers.
            buffers = {buffer.data_ptr() for buffer in module.buffers()}
            lifted = (value for name, value in program.constants.items() if "lifted_tensor" in name)
            if any(isinstance(value, Tensor) and value.data_ptr() in buffers for value in lifted):
                program = torch.export.export(module, args, kwargs, strict=True)
            return program
    except ArmcError as error:
        if "DataDependent" not in type(error.__cause__).__name__:
            raise
        place = str(error).partition("torch.export could not")[0]
        raise ArmcError(
            f"{place}the model's control flow, or a shape, depends on a tensor's data; a .pte has one fixed path.\n"
            "Compute both sides and pick with torch.where, or make the choice in the firmware."
        ) from error.__cause__


def _needs_functionalizing(program: ExportedProgram) -> bool:
    """Retracing is slow, and needless if every in-place step only overwrites a fresh result that nothing views."""
    order = {node: index for index, node in enumerate(program.graph.nodes)}

    def aliases(node: fx.Node) -> bool:
        schema = getattr(node.target, "_schema", None)
        return schema is None or any(each.alias_info for each in schema.returns) or "dropout" in schema.name

    for node in order:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return True
        if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
            continue
        written = node.args[0]
        if not isinstance(written, fx.Node) or not functional_form(node.target):
            return True
        is_fresh = not aliases(written) or getattr(getattr(written.target, "_schema", None), "is_mutable", False)
        if not is_fresh or any(
            order[user] > order[node] or aliases(user) for user in written.users if user is not node
        ):
            return True
    return False
