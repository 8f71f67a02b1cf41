"""The model as the stages hand it on: a graph of primitives, and what its inputs and outputs are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from armc.core.dag import Graph, Origin
from armc.core.qparams import QParams
from armc.data.samples import Sample, Samples, Slot
from armc.ir.graph import Node, Visitor, evaluate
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
        return tensor.permute(0, 2, 3, 1).contiguous() if self.format.nhwc else tensor

    def to_model(self, tensor: Tensor) -> Tensor:
        tensor = tensor.permute(0, 3, 1, 2).contiguous() if self.format.nhwc else tensor
        return self.slot.normalised(tensor) if self.slot and self.format.normalises else tensor

    def encode(self, real: Tensor) -> Tensor:
        return torch.from_numpy(self.qparams.encode(real.numpy())) if self.qparams else real

    def decode(self, stored: Tensor) -> Tensor:
        return torch.as_tensor(self.qparams.decode(stored.numpy())).float() if self.qparams else stored


@dataclass
class State:
    name: str
    initial: Tensor
    qparams: QParams | None = None  # set where it is stored quantized


@dataclass
class Network:
    """The graph takes the inputs and then the states, and gives the outputs and then the new states."""

    graph: Graph[Node]
    inputs: list[Port]
    outputs: list[Port]
    states: list[State]
    origins: list[Origin]  # of each operator that does work on the inputs
    loops: dict[int, int] = field(default_factory=dict)  # for --state: the model's own input for each such output
    rewrites: list[str] = field(default_factory=list)

    @property
    def state_nodes(self) -> list[tuple[Node, Node]]:
        return list(zip(self.graph.inputs[len(self.inputs) :], self.graph.outputs[len(self.outputs) :], strict=True))

    def run(self, samples: Samples | Sequence[Sample], visit: Visitor | None = None) -> Iterator[list[Tensor]]:
        """The float outputs for each sample of the model's inputs, with state carried along."""
        state, starts = [each.initial for each in self.states], getattr(samples, "starts", ())
        for index, sample in enumerate(samples):
            state = [each.initial for each in self.states] if index in starts else state
            inputs = [port.from_model(tensor) for port, tensor in zip(self.inputs, sample, strict=True)]
            with torch.inference_mode():
                results = evaluate(self.graph, [*inputs, *state], visit)
            state = results[len(self.outputs) :]
            yield results[: len(self.outputs)]

    def as_text(self) -> str:
        numbers = {node: number for number, node in enumerate(self.graph.nodes())}
        lines = []
        for node, number in numbers.items():
            plain = {key: value for key, value in vars(node.op).items() if isinstance(value, (int, float, str, tuple))}
            operands = [*(f"%{numbers[x]}" for x in node.inputs), *(f"{key}={value}" for key, value in plain.items())]
            kind = node.qparams if node.statistics else str(node.dtype).removeprefix("torch.")
            notes = [*map(str, node.origins[:1]), *([f"CPU: {node.refusal}"] if node.refusal else [])]
            lines.append(
                f"%{number} = {type(node.op).__name__}({', '.join(operands)}): {list(node.shape)} {kind}"
                + "".join(f"  # {note}" for note in notes)
            )
        return "\n".join([*lines, "return " + ", ".join(f"%{numbers[x]}" for x in self.graph.outputs), ""])
