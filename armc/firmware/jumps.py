"""Branches and loops. ExecuTorch has one jump, which is taken if its condition is false."""

from armc.firmware.code import Code, Inexpressible
from armc.firmware.lives import Step
from armc.pte.program import Instruction, Tensor


def label(destination: int) -> str:
    return f"instruction_{destination}"


def step_of(jump: Instruction, destination: int, at: int) -> Step:
    """An instruction's step is the one after its own number, since the inputs come first."""
    (condition,) = jump.args
    if not isinstance(condition, bool) and (condition.dtype, condition.nbytes) != ("bool", 1):
        raise Inexpressible("its condition is not one boolean")
    return Step(jump.tensors, [], successors=[destination + 1] + [at + 2] * (condition is not False))


def write_jump(c: Code, condition: Tensor | bool, destination: int) -> None:
    if condition is False:
        c.add(f"goto {label(destination)};")
    else:
        c.add(f"if (!{1 if condition is True else f'*({c.address(condition)})'})", f"    goto {label(destination)};")
