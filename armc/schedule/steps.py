"""A method as a list of steps. A step is a call of a delegate, a jump, or one of the calls in `armc.kernels`."""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armc.core.dag import Origin
from armc.schedule.tensors import Tensor, tensors_in

MAX_ITERATIONS = 10_000  # iterations of the loops in one call, after which the host takes them for endless


class Role(enum.IntEnum):
    """The numbers are stored in a .pte."""

    LAYER = 0  # the model's work, on the unit that was meant for it
    CONVERSION = 1  # quantizes, dequantizes, casts or copies where two units meet, or at an input or an output
    FALLBACK = 2  # the model's work, on the CPU or in float because the intended unit refused it


@dataclass(eq=False, kw_only=True)
class Step:
    role: Role = Role.LAYER
    origin: Origin | None = None  # the operator of the model that it works for

    @property
    def reads(self) -> list[Tensor]:
        return []

    @property
    def writes(self) -> list[Tensor]:
        return []

    @property
    def tensors(self) -> list[Tensor]:
        return self.reads + self.writes


@dataclass(eq=False)
class Delegate:
    backend: str
    blob: bytes | memoryview
    specs: dict[str, bytes]


@dataclass(eq=False)
class DelegateCall(Step):
    delegate: Delegate
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def reads(self) -> list[Tensor]:
        return self.inputs

    @property
    def writes(self) -> list[Tensor]:
        return self.outputs


@dataclass(eq=False)
class Jump(Step):
    """Goes to the step at `destination` if the condition is false. Branches and loops are made of these."""

    condition: Tensor | bool
    destination: int = 0

    @property
    def reads(self) -> list[Tensor]:
        return tensors_in([self.condition])


@dataclass
class Schedule:
    """One method. One with no inputs and no steps gives a constant, such as an input's scale."""

    name: str
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    arenas: list[int] = field(default_factory=lambda: [0])  # the bytes of each in the .pte
    state: list[Tensor] = field(default_factory=list)
    in_pte: "Schedule | None" = None  # what ExecuTorch runs instead, if only the C has some of these kernels

    @staticmethod
    def constant(name: str, value: float | int | bytes) -> "Schedule":
        if isinstance(value, bytes):
            return Schedule(name, outputs=[Tensor.constant(np.frombuffer(value, np.uint8))])
        return Schedule(name, outputs=[value])

    @property
    def constant_bytes(self) -> bytes:
        """What `constant` was given, if that was bytes."""
        return b"".join(tensor.storage.data or b"" for tensor in tensors_in(self.outputs))

    @property
    def tensors(self) -> list[Tensor]:
        found = tensors_in([*self.inputs, *self.outputs, *self.state])
        for step in self.steps:
            found += step.tensors
        return list(dict.fromkeys(found))

    @property
    def delegates(self) -> list[Delegate]:
        return [step.delegate for step in self.steps if isinstance(step, DelegateCall)]

    @property
    def branches(self) -> list[range]:
        """The steps between each forward jump and its destination: a branch, or a loop's body."""
        return [
            range(at + 1, step.destination)
            for at, step in enumerate(self.steps)
            if isinstance(step, Jump) and step.destination > at
        ]

    @property
    def is_constant(self) -> bool:
        return not self.inputs and not self.steps

    @property
    def is_fully_delegated(self) -> bool:
        return all(step.role != Role.FALLBACK for step in self.steps)
