"""An exported program with no in-place step that the decomposition could not take for a plain one."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from armc.core.errors import ArmcError
from armc.core.sources import frames_of, user_line
from armc.core.torch_private import HigherOrderOperator, OpOverload, schema
from armc.ops.tracing import functional_form

aten = torch.ops.aten


def is_flow(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in ("cond", "while_loop")


def functionalized(program: ExportedProgram, folder: Path | None) -> ExportedProgram:
    """Retracing is slow, and needless if every in-place step only overwrites a fresh result that nothing views."""
    branches = list(_branches(program.graph_module))
    for branch in branches:
        _refuse_outside_writes(branch.graph, folder)
    if not any(_needs_retracing(each.graph) for each in (program.graph_module, *branches)):
        return program
    if branches or _aliased_buffers(program):
        program = copy.deepcopy(program)
        for branch in _branches(program.graph_module):
            _copy_results(branch)
        _use_first_names(program)
    return program.run_decompositions({})


def _aliased_buffers(program: ExportedProgram) -> dict[str, str]:
    """For each placeholder of a buffer that an earlier one stands for too, that earlier one."""
    stored = {**program.state_dict, **program.constants}
    first_of: dict[object, str] = {}
    aliases = {}
    for placeholder, path in program.graph_signature.inputs_to_buffers.items():
        buffer = stored[path]
        first = first_of.setdefault((buffer.data_ptr(), buffer.shape, buffer.stride()), placeholder)
        if first != placeholder:
            aliases[placeholder] = first
    return aliases


def _use_first_names(program: ExportedProgram) -> None:
    """A buffer under two names is one state. torch's retracing fails on a write to one of two inputs that alias."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for alias, first in _aliased_buffers(program).items():
        node, path = placeholders[alias], program.graph_signature.inputs_to_buffers[alias]
        node.replace_all_uses_with(placeholders[first])
        node.meta["val"] = node.meta["val"].clone()
        stored = program.state_dict if path in program.state_dict else program.constants
        stored[path] = stored[path].clone()
    program.graph_module.recompile()


def _branches(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    for node in filter(is_flow, module.graph.nodes):
        for branch in (getattr(module, x.target, None) for x in node.all_input_nodes if x.op == "get_attr"):
            yield from (branch, *_branches(branch)) if isinstance(branch, fx.GraphModule) else ()


def _aliases(node: fx.Node) -> bool:
    known = schema(node.target) if isinstance(node.target, OpOverload) else None
    return known is None or any(each.alias_info for each in known.returns) or "dropout" in known.name


def _writes(node: fx.Node) -> bool:
    return (
        isinstance(node.target, OpOverload) and schema(node.target).is_mutable and node.target != aten.detach_.default
    )


def _needs_retracing(graph: fx.Graph) -> bool:
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in order:
        if isinstance(node.target, HigherOrderOperator) and not is_flow(node):
            return True
        if not _writes(node):
            continue
        written = node.args[0]
        if not isinstance(written, fx.Node) or not functional_form(node.target):
            return True
        is_fresh = not _aliases(written) or _writes(written)
        if not is_fresh or any(order[x] > order[node] or _aliases(x) for x in written.users if x is not node):
            return True
    return False


def _refuse_outside_writes(branch: fx.Graph, folder: Path | None) -> None:
    for node in filter(_writes, branch.nodes):
        base = node
        while isinstance(base.target, OpOverload) and _aliases(base) and base.all_input_nodes:
            base = base.all_input_nodes[0]
        if base.op == "placeholder":
            place = user_line(frames_of(node.meta.get("stack_trace") or ""), folder)
            prefix = f"{place}: " if place else ""
            raise ArmcError(
                f"{prefix}a branch or a loop writes to a tensor from outside it.\n"
                "Return the new value, and copy_() it after the branch or the loop."
            )


def _copy_results(branch: fx.GraphModule) -> None:
    """torch's retracing refuses a branch that hands an operand on as it is."""
    output = branch.graph.output_node()

    def copied(result: fx.Node) -> fx.Node:
        if not isinstance(result.meta.get("val"), Tensor):
            return result
        made = branch.graph.call_function(aten.clone.default, (result,))
        made.meta.update(result.meta)
        return made

    with branch.graph.inserting_before(output):
        output.args = fx.node.map_arg(output.args, copied)
    branch.recompile()
