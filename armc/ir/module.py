"""The model as the stages hand it on: methods, each a graph of primitives, and the state that they share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from armc.core.dag import Graph, Origin
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.data import cameras
from armc.data.samples import Sample, Slot, method_of
from armc.facts.streams import Stream
from armc.ir.flow import Branch, Iteration, Merge, structure
from armc.ir.graph import Node, Shape, Visitor
from armc.ir.walk import evaluate
from armc.options import Format


@dataclass
class Port:
    """An input or output of the program, and how it relates to the model's own tensor."""

    name: str
    format: Format = Format()
    slot: Slot | None = None
    qparams: QParams | None = None  # set where firmware exchanges codes

    def from_model(self, tensor: Tensor) -> Tensor:
        """The real values that this port holds for one of the model's tensors."""
        if self.slot and self.format.normalises:
            tensor = tensor * self.slot.per_channel(self.format.std, 1) + self.slot.per_channel(self.format.mean, 0)
        if self.format.pixels:
            tensor = cameras.to_camera(tensor, self.format.pixels)
        if self.format.pixels == cameras.RGB565:  # its bytes are last already
            return tensor
        return tensor.permute(0, 2, 3, 1).contiguous() if self.format.nhwc else tensor

    def in_model_layout(self, tensor: Tensor) -> Tensor:
        return tensor.permute(0, 3, 1, 2).contiguous() if self.format.nhwc else tensor

    def encode(self, real: Tensor) -> Tensor:
        return torch.from_numpy(self.qparams.encode(real.numpy())) if self.qparams else real

    def decode(self, stored: Tensor) -> Tensor:
        return torch.as_tensor(self.qparams.decode(stored.numpy())).float() if self.qparams else stored


@dataclass
class State:
    name: str
    initial: Tensor
    qparams: QParams | None = None  # set where it is stored quantized
    axes: Shape | None = None  # set where it is stored as the model's own tensor.permute(axes)

    @property
    def layout(self) -> str | None:
        return "axes " + ",".join(map(str, self.axes)) if self.axes else None

    @property
    def initial_in_model_layout(self) -> Tensor:
        return self.initial.movedim(tuple(range(len(self.axes))), self.axes) if self.axes else self.initial


@dataclass
class Method:
    """The graph takes the inputs and then the states, and gives the outputs and then the new states."""

    name: str
    graph: Graph[Node]
    inputs: list[Port]
    outputs: list[Port]
    states: list[State]
    origins: list[Origin]  # of each operator that does work on the inputs
    loops: dict[int, int] = field(default_factory=dict)  # for --state: the model's own input for each such output
    rewrites: list[str] = field(default_factory=list)  # as the report names them
    stream: Stream | None = None  # set by --stream

    @property
    def state_nodes(self) -> list[tuple[Node, Node]]:
        return list(zip(self.graph.inputs[len(self.inputs) :], self.graph.outputs[len(self.outputs) :], strict=True))

    @property
    def port_nodes(self) -> list[tuple[Port, Node]]:
        sides = (self.inputs, self.graph.inputs), (self.outputs, self.graph.outputs)
        return [pair for ports, nodes in sides for pair in zip(ports, nodes, strict=False)]

    def copy(self, remake: Callable[[Node, list[Node]], Node]) -> "Method":
        return replace(
            self,
            graph=self.graph.copy(remake),
            inputs=[replace(port) for port in self.inputs],
            outputs=[replace(port) for port in self.outputs],
            states=[replace(state) for state in self.states],
            rewrites=list(self.rewrites),
        )


@dataclass
class Module:
    """States of one name, in whichever method, are one state."""

    methods: list[Method]

    def method_for(self, sample: Sample) -> Method:
        return next(method for method in self.methods if method_of(sample) in (None, method.name))

    @property
    def states(self) -> dict[str, State]:
        return {state.name: state for method in self.methods for state in method.states}

    @property
    def state_nodes(self) -> dict[str, list[tuple[Node, Node]]]:
        """Where each method reads each state, and what it writes to it."""
        found: dict[str, list[tuple[Node, Node]]] = {}
        for method in self.methods:
            for state, nodes in zip(method.states, method.state_nodes, strict=True):
                found.setdefault(state.name, []).append(nodes)
        return found

    @property
    def warm_up_calls(self) -> int:
        """A stream's first calls in each sequence only fill its state. They are neither observed nor judged."""
        return max((method.stream.warm_up_calls for method in self.methods if method.stream), default=0)

    @property
    def input_origins(self) -> dict[Node, Origin]:
        """No operator makes an input or a state, but the report shows them, and a flag can name them."""
        return {
            node: Origin.of_input(node.op.name, is_state=at >= len(method.inputs))
            for method in self.methods
            for at, node in enumerate(method.graph.inputs)
        }

    def nodes(self) -> list[Node]:
        return [node for method in self.methods for node in method.graph.nodes()]

    def copy(self, remake: Callable[[Node, list[Node]], Node] = Node.twin) -> "Module":
        """One that can be rewritten. `remake` gives each node's twin, from the node and the twins of its inputs."""
        return Module([method.copy(remake) for method in self.methods])

    def freeze(self) -> "Module":
        """Each node gets a name, such as `features.3:Conv`, by which plans and choices of form can refer to it."""
        taken, counts = {node.name for node in self.nodes()}, Counter[str]()
        for method in self.methods:
            method.graph.freeze()
            prefix = f"{method.name}/" if len(self.methods) > 1 else ""
            for node in (node for node in method.graph.nodes() if not node.name):
                origin = next(iter(node.origins), None)
                place = (origin.module or origin.operator) if origin else getattr(node.op, "name", "")
                stem = name = f"{prefix}{place}:{node.kind}"
                while name in taken:
                    counts[stem] += 1
                    name = f"{stem}#{counts[stem] + 1}"
                node.name = name
                taken.add(name)
        return self

    def calls(self, samples: Iterable[Sample]) -> Iterator[tuple[bool, Method, list[Tensor]]]:
        """For each sample of the model's inputs: whether the state starts anew, the method, and its graph's inputs."""
        starts = {0, *getattr(samples, "starts", ())}
        for index, sample in enumerate(samples):
            method = self.method_for(sample)
            yield index in starts, method, [port.from_model(x) for port, x in zip(method.inputs, sample, strict=True)]

    def run(
        self, samples: Iterable[Sample], visit: Visitor | None = None, *, visits_warm_up: bool = False
    ) -> Iterator[list[Tensor]]:
        """The float outputs for each sample, with state carried along."""
        unvisited = 0 if visits_warm_up else self.warm_up_calls
        for is_start, method, inputs in self.calls(samples):
            if is_start:
                state = {name: each.initial for name, each in self.states.items()}
                calls = 0
            calls += 1
            operands = [*inputs, *(state[each.name] for each in method.states)]
            with torch.inference_mode():
                results = evaluate(method.graph, operands, visit if calls > unvisited else None)
            state.update(zip((each.name for each in method.states), results[len(method.outputs) :], strict=True))
            yield results[: len(method.outputs)]

    def branches_taken(self, samples: Iterable[Sample]) -> Iterator[Counter[Branch]]:
        """For each sample, how often it enters each branch in float. A loop's body counts once for each iteration."""
        flows = [flow for method in self.methods for flow in structure(method.graph).flows()]
        first_merges = {flow.merges[0] for flow in flows if not flow.fork.is_loop}
        taken = Counter[Branch]()

        def count(node: Node, result: Tensor, operands: list[Tensor]) -> Tensor:
            if isinstance(node.op, Iteration):
                taken[node.op.branch] += 1
            elif isinstance(node.op, Merge) and node in first_merges:
                taken[Branch(node.op.fork, bool(operands[0]))] += 1
            return result

        for _ in self.run(samples, count, visits_warm_up=True):
            yield taken.copy()
            taken.clear()

    def as_text(self, refusals: Mapping[Node, Refusal] | None = None) -> str:
        return "\n".join(_as_text(method, refusals or {}) for method in self.methods)


def _as_text(method: Method, refusals: Mapping[Node, Refusal]) -> str:
    numbers = {node: number for number, node in enumerate(method.graph.nodes())}
    lines = [f"{method.name}:"]
    for node, number in numbers.items():
        plain = {key: value for key, value in vars(node.op).items() if isinstance(value, (int, float, str, tuple))}
        operands = [*(f"%{numbers[x]}" for x in node.inputs), *(f"{key}={value}" for key, value in plain.items())]
        kind = node.qparams if node.is_planned else str(node.dtype).removeprefix("torch.")
        refusal = refusals.get(node) or (node.plan.refusal if node.is_planned else node.op.refusal())
        notes = [*map(str, node.origins[:1]), *([f"CPU: {refusal}"] if refusal else [])]
        lines.append(
            f"%{number} = {node.kind}({', '.join(operands)}): {list(node.shape)} {kind}"
            + "".join(f"  # {note}" for note in notes)
        )
    return "\n".join([*lines, "return " + ", ".join(f"%{numbers[x]}" for x in method.graph.outputs), ""])
