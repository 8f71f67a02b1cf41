"""ExecuTorch's portable CPU kernels, and the primitive that calls one."""

import functools
import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.torch_private import OpOverload, pytree, schema
from armc.ir.graph import Node, Op, Traced, node_of

# An out variant takes these from its `out` tensor.
TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def _kernel_names() -> dict[str, list[str]]:
    package: Any = importlib.util.find_spec("executorch.kernels")
    listing = Path(next(iter(package.submodule_search_locations)), "portable", "functions.yaml").read_text()
    overloads: dict[str, list[str]] = {}
    for name, overload in re.findall(r"^- (?:op|func): (\w+)\.(\w+)", listing, re.MULTILINE):
        overloads.setdefault(name, []).append(overload)
    return overloads


@functools.cache
def kernel_for(func: OpOverload) -> OpOverload | None:
    """The out variant of an ATen operator, if ExecuTorch has a portable kernel for it."""
    name = func.overloadpacket.__name__
    if func.is_view:
        name += "_copy"

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        formals = schema(overload).arguments
        return [(a.name, str(a.type)) for a in formals if not a.is_out and a.name not in TENSOR_OPTIONS]

    names = _kernel_names().get(name, []) if func.namespace == "aten" else []
    kernels = (getattr(getattr(torch.ops.aten, name), overload, None) for overload in names)
    return next((kernel for kernel in kernels if kernel and signature(kernel) == signature(func)), None)


class _Operand:
    """The place of a tensor among a call's arguments."""


@dataclass(frozen=True, eq=False)
class Call:
    func: OpOverload
    leaves: list[Any]
    structure: pytree.TreeSpec
    refusal: Refusal
    results: list[tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=list)

    def arguments(self, operands: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(operands)
        leaves = [next(supply) if leaf is _Operand else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs


@dataclass(frozen=True, eq=False)
class Portable(Op):
    """One result of an ATen call that stays on the CPU."""

    call: Call
    result: int
    needs_extremes = True

    @property
    def leaves_ties_open(self) -> bool:
        return self.call.func is torch.ops.aten.topk.default

    def evaluate(self, *operands: Tensor) -> Tensor:
        args, kwargs = self.call.arguments(tuple(x.contiguous() for x in operands))
        result: Tensor = pytree.tree_leaves(self.call.func(*args, **kwargs))[self.result]
        return result

    def refusal(self) -> Refusal:
        return self.call.refusal


def portable(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: Refusal) -> Any:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    inputs = [node_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    call = Call(func, [_Operand if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure, refusal)
    args, kwargs = call.arguments(tuple(x.example.contiguous() for x in inputs))
    examples, shape = pytree.tree_flatten(func(*args, **kwargs))
    call.results.extend((example.dtype, tuple(example.shape)) for example in examples)
    nodes = [Node(Portable(call, n), inputs, example) for n, example in enumerate(examples)]
    return pytree.tree_unflatten([Traced(node) if node.size else node.example for node in nodes], shape)
