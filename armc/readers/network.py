"""A model file's graph, with each operator as a torch function.

The same functions run on real tensors, as the original, and on traced ones, which turns them into primitives.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import ArmcError, Untraceable, first_line
from armc.core.qparams import QParams
from armc.ir.graph import Traced
from armc.options import check_size

Key = str | int  # of a tensor


@dataclass(frozen=True)
class Edge:
    """An input or output. One with `qparams` is a float to the layers, and codes to the firmware."""

    key: Key
    name: str
    dtype: torch.dtype = torch.float32
    shape: tuple[int | str, ...] = ()  # of an input. A free dimension is its name, which may be empty
    qparams: QParams | None = None


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    inputs: Sequence[Key | None]  # None for an optional one that is left out
    outputs: Sequence[Key | None]
    function: Callable[..., Any]
    branches: Sequence[Sequence["Layer"]] = ()  # if it has any, its function gives the number of the one to run


Visit = Callable[[Layer, list[Any]], Any]


@dataclass
class Network:
    file: str  # its name, for messages
    inputs: list[Edge]
    outputs: list[Edge]
    layers: list[Layer]
    constants: dict[Key, Tensor]
    states: dict[Key, tuple[str, Tensor]] = field(default_factory=dict)  # name and first value; layers overwrite them
    is_quantized: bool = False
    is_channels_last: bool = False

    def run(self, values: dict[Key, Tensor], visit: Visit | None = None) -> dict[Key, Tensor]:
        """From the inputs and states to every tensor. `visit` calls each layer's function."""
        values = self.constants | values
        self._run(self.layers, values, visit or _call)
        for edge in self.outputs:
            if edge.key not in values:
                raise ArmcError(f"{self.file} is damaged: nothing computes its output {edge.name}")
        return values

    def _run(self, layers: Sequence[Layer], values: dict[Key, Tensor], visit: Visit) -> None:
        for layer in layers:
            place = f"{self.file}: {layer.name}: {layer.operator}"
            if any(key is not None and key not in values for key in layer.inputs):
                raise ArmcError(f"{place} reads a tensor that nothing computes, so the file is damaged")
            try:
                result = visit(layer, [None if key is None else values[key] for key in layer.inputs])
                if not layer.branches:
                    values.update(_named_results(layer, result))
            except MemoryError:
                raise
            except Exception as error:  # the file chooses every operand and attribute, so torch may raise anything
                raise ArmcError(f"{place} cannot be compiled: {first_line(error)}") from error
            if layer.branches:
                self._run(layer.branches[result], values, visit)

    def as_text(self) -> str:
        return "".join(f"{list(x.outputs)} = {x.operator}{list(x.inputs)}  # {x.name}\n" for x in self.layers)


def _call(layer: Layer, operands: list[Any]) -> Any:
    return layer.function(*operands)


def _named_results(layer: Layer, result: Tensor | Sequence[Tensor]) -> dict[Key, Tensor]:
    results = [result] if isinstance(result, Tensor) else list(result)
    named = {}
    for index, key in enumerate(layer.outputs):
        if key is None:
            continue
        if index >= len(results):
            raise Untraceable(f"armc does not compute its output {index}")
        check_size("its result", results[index].numel())
        named[key] = results[index]
    return named


def constant_values(operand: Tensor | Sequence[Any], what: str) -> list[Any]:
    """Of an operand that sets a shape or a choice, or of an attribute that stands in its place."""
    if isinstance(operand, Traced):
        raise Untraceable(f"its {what} is computed from the model's inputs, and must be a constant")
    return operand.flatten().tolist() if isinstance(operand, Tensor) else list(operand)


def constant_value(operand: Tensor | float, what: str) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    (value,) = constant_values(operand, what)
    return value


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Untraceable(reason)


def refuse_unknown(file: str, operators: Iterable[str]) -> None:
    names = sorted(set(operators))
    if names:
        raise ArmcError(
            f"{file} has operators that armc does not read: {', '.join(names)}.\n"
            "Export the model without those steps, and move them to the firmware."
        )
