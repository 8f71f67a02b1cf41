"""What stands in for a delegate's hardware: the interpreter for an Ethos-U, and otherwise TOSA's reference model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from tosa.TosaGraph import TosaGraph

from armc import native
from armc.core.errors import ArmcError, first_line
from armc.runtime.ethos_u import Interpreter
from armc.schedule import Delegate


class Runner(Protocol):
    @property
    def input_count(self) -> int: ...

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class ReferenceModel:
    def __init__(self, tosa: bytes) -> None:
        self.tosa = tosa
        self.input_count: int = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0).InputsLength()

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            signless = [x.view(np.int8) if x.dtype == np.uint8 else x for x in inputs]
            return list(native.call("reference", self.tosa, signless))
        except native.NativeError as error:
            raise ArmcError(f"the TOSA reference model could not run a delegate: {first_line(error)}") from error


def runner_for(delegate: Delegate, tosa_of: Callable[[Delegate], bytes]) -> Runner:
    """`tosa_of` is asked only for a delegate whose own bytes cannot be executed here."""
    if delegate.backend == "EthosUBackend":
        return Interpreter(delegate.blob)
    return ReferenceModel(bytes(delegate.blob) if delegate.backend == "TOSABackend" else tosa_of(delegate))
