"""The model graph: a few dozen primitives that know their own arithmetic, scaling rule and lowering."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from armc.core.dag import Vertex
from armc.core.errors import Refusal
from armc.core.qparams import BOOL, INT8, QParams
from armc.core.torch_private import NO_TORCH_FUNCTION, wrapper_subclass
from armc.ir.planned import Range, TensorPlan
from armc.targets import Target
from armc.tosa.autotuner import Autotuner
from armc.tosa.dialect import Shape, Value


class Scaling(enum.Enum):
    """How a result's scale and zero point follow from its operands'."""

    OWN = enum.auto()  # any will do
    PICK = enum.auto()  # each result is one of the first operand's codes
    BLEND = enum.auto()  # keeps the first operand's qparams, but mixes its codes
    JOIN = enum.auto()  # each result is one of several operands' values, so they all take its qparams


@dataclass
class Lowering:
    """What a lowering may ask of the back end."""

    target: Target
    choose: Autotuner
    checks_streams: bool = True  # a build that serves for its costs alone needs no check

    @property
    def truth(self) -> QParams:
        """Where there are no booleans, int8 zeros and ones stand in."""
        return BOOL if self.target.has_bool else INT8


class WeightTraits:
    """What the quantizer and the search ask about a primitive's weights. The defaults are those of one with none."""

    is_lookup: ClassVar[bool] = False  # its first operand is a table, such as an embedding

    @property
    def has_free_weights(self) -> bool:
        """Whether it is a layer whose weights may still change: not one that arrived quantized."""
        return False

    @property
    def gains(self) -> Tensor | None:
        """For a linear operator: how much each channel of its result magnifies noise in its operand."""
        return None

    def products(self, node: Node) -> int:
        """Its multiply-accumulates."""
        return 0


class RangeTraits:
    """What the choice of ranges, scales and widths asks. The defaults are safe."""

    scaling: ClassVar[Scaling] = Scaling.OWN
    needs_extremes: ClassVar[bool] = False  # the largest values are the ones that count, so none may be clipped
    ignores_lowest: ClassVar[bool] = False  # values far below the others have no effect on it

    @property
    def is_maximum(self) -> bool:
        return False

    @property
    def limits(self) -> Range | None:
        """What it clamps its result to."""
        return None

    @property
    def given_qparams(self) -> QParams | None:
        """Of its result, where the model came with them."""
        return None

    def carried(self, node: Node) -> Sequence[Node]:
        """The operands whose values reach the result as they are: not masks or indices."""
        if self.scaling is Scaling.OWN:
            return ()
        return node.inputs if self.scaling is Scaling.JOIN else node.inputs[:1]

    def mask_gain(self, node: Node, operand: Node) -> float | None:
        """How much further down an operand's masked values must lie than the result's, if they reach it at all."""
        return 1 if self.scaling in (Scaling.PICK, Scaling.JOIN) and operand in self.carried(node) else None

    def resolution(self, *steps: float) -> float:
        """The least change of the result, for operands that change in these steps. No finer scale is of any use."""
        return 0.0

    def reads_int16(self, target: Target) -> bool:
        """If not, it takes its operands as `TensorPlan.as_int8` says."""
        return True


class ExactnessTraits:
    """What is asked where results must be exact: for whole numbers in floats, and for ties. The defaults are safe."""

    scaling: ClassVar[Scaling]
    divides_whole: ClassVar[bool] = False  # it gives a rounded quotient of floats, or what that leaves over

    @property
    def keeps_whole_numbers(self) -> bool:
        return self.scaling in (Scaling.PICK, Scaling.JOIN)

    @property
    def rounds(self) -> bool:
        """Whether it gives whole numbers whatever its operands are."""
        return False

    @property
    def tells_neighbours_apart(self) -> bool:
        """Whether an operand of 2.98 in the place of 3 gives quite another result."""
        return False

    @property
    def leaves_ties_open(self) -> bool:
        """Whether it ranks values, and PyTorch does not say in which order equal ones come."""
        return False


@dataclass(frozen=True, eq=False)
class Op(WeightTraits, RangeTraits, ExactnessTraits):
    """A primitive needs `evaluate`, `lower` and its `scaling`. `interfaces.py` has what only some can do.

    Operators that compare equal are computed once, so those that hold tensors compare by identity.
    """

    pointwise: ClassVar[bool] = False
    moves_data: ClassVar[bool] = False
    is_gate: ClassVar[bool] = False  # it is the boundary of a branch or a loop, and no unit computes it

    @property
    def is_view(self) -> bool:
        """On the CPU it is another name for the same bytes, or the quantize step that an edge has anyway."""
        return False

    def evaluate(self, *args: Any, **_: Any) -> Tensor:
        """The float result. Traced, this is also the operator's form on the CPU."""
        raise NotImplementedError

    def lower(self, *args: Any, **_: Any) -> Value:
        """From a Lowering, the node and its operands' values: the node's value with its qparams, or else a Refusal."""
        raise NotImplementedError

    def permuted(self, perm: Shape) -> Self | None:
        """The same operator for operands whose axis `a` now lies at `perm[a]`, if there is one."""
        return self if self.pointwise else None

    def expand(self, node: Node) -> Node | None:
        """The primitives that stand for this one on a target with no kernel for it."""
        return None

    def refusal(self) -> Refusal | None:
        """Why it runs on the CPU's portable kernels whatever the plan."""
        return None

    def on(self, *inputs: Node) -> Node:
        example = self.evaluate(*(x.example for x in inputs))
        if all(x.is_constant for x in inputs) or not example.numel():
            return constant(example)
        return Node(self, inputs, example)

    def __call__(self, *tensors: Tensor) -> Tensor:
        return tensor_of(self.on(*map(node_of, tensors)))


@dataclass(frozen=True, eq=False)
class Input(Op):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Op):
    pass


class Node(Vertex):
    """One tensor of the model. `example` is its value for the example inputs, and gives its shape and type.

    The hints are set while the graph is built. What later stages decide is kept beside the graph, never in it.
    """

    def __init__(self, op: Op, inputs: Sequence[Self], example: Tensor, plan: TensorPlan | None = None) -> None:
        super().__init__(inputs)
        self.op, self.example, self._plan = op, example, plan
        self.name = ""  # given when the module is frozen, and the same in each copy and in each compile
        self.min_bits = 8
        self.bounds: Range | None = plan.bounds if plan else None  # a range that needs no calibration
        self.tie: Hashable = None  # nodes with the same tie share their quantization parameters

    def twin(self, inputs: Sequence[Node], op: Op | None = None, plan: TensorPlan | None = None) -> Node:
        """The same tensor in a copy of the graph."""
        twin = Node(op or self.op, inputs, self.example, plan)
        twin.name, twin.origins = self.name, self.origins
        twin.succeed(self)
        return twin

    @property
    def plan(self) -> TensorPlan:
        """Lowerings see a copy of the graph whose nodes are made with their part of the plan."""
        assert self._plan, "the float graph has no plan"
        return self._plan

    @property
    def is_planned(self) -> bool:
        return self._plan is not None

    @property
    def qparams(self) -> QParams:
        return self.plan.qparams

    @property
    def kind(self) -> Hashable:
        return type(self.op).__name__

    @property
    def shape(self) -> Shape:
        return tuple(self.example.shape)

    @property
    def rank(self) -> int:
        return self.example.dim()

    @property
    def size(self) -> int:
        return self.example.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def only_moves(self) -> bool:
        """Whether each of its values is one of its first operand's, in another place."""
        return self.op.moves_data and self.op.scaling is Scaling.PICK

    @property
    def unmoved(self) -> Node:
        """What computes its values."""
        return self.inputs[0].unmoved if self.only_moves else self

    @property
    def readers(self) -> list[Node]:
        """Its users, seen through whatever only moves it."""
        return [reader for user in self.users for reader in (user.readers if user.only_moves else [user])]

    @property
    def has_hints(self) -> bool:
        return self.min_bits > 8 or self.bounds is not None

    def hinted(self, *, min_bits: int = 8, bounds: Range | None = None) -> Self:
        self.min_bits, self.bounds = max(self.min_bits, min_bits), self.bounds or bounds
        return self

    def succeed(self, old: Node) -> None:
        self.hinted(min_bits=old.min_bits, bounds=old.bounds)
        self.tie = self.tie or old.tie


def constant(tensor: Tensor) -> Node:
    return Node(Constant(), (), tensor.float() if tensor.is_floating_point() else tensor)


TRACER: ContextVar[Any] = ContextVar("tracer")  # set by `tracing.Tracer`


class Traced(Tensor):
    """Stands for a node while torch code runs. Plain tensors are constants, so what depends on them alone folds."""

    node: Node
    aliases: list[Traced]
    is_stale: bool
    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __new__(cls, node: Node) -> Traced:
        self = wrapper_subclass(cls, node.shape, dtype=node.dtype)
        self.node, self.aliases, self.is_stale = node, [], False
        return self

    def __init__(self, node: Node) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({type(self.node.op).__name__}, {self.node.shape})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        return TRACER.get().dispatch(func, args, kwargs or {})


def node_of(tensor: Tensor) -> Node:
    if not isinstance(tensor, Traced):
        return constant(tensor)
    if tensor.is_stale:
        raise NotImplementedError("a tensor is read after a write through one of its views")
    return tensor.node


def tensor_of(node: Node) -> Tensor:
    return node.example if node.is_constant else Traced(node)


def are_whole(*values: Any) -> bool:
    return all(bool((each == each.round()).all()) for each in map(torch.as_tensor, values))


def wide(tensor: Tensor) -> Tensor:
    """Ask for 16 bits for an intermediate result."""
    node_of(tensor).hinted(min_bits=16)
    return tensor


def tied(tensor: Tensor, tie: Hashable) -> Tensor:
    node_of(tensor).tie = tie
    return tensor


Visitor = Callable[[Node, Tensor, list[Tensor]], Tensor]
Step = Callable[[Node, list[Tensor]], Tensor]
