"""The numbers of ExecuTorch's `program.fbs` that its writer and its reader share."""

import enum

VALUE_KINDS = (
    None, "Null", "Int", "Bool", "Double", "Tensor", "String",
    "IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList",
)  # fmt: skip
MAX_FILE_BYTES = 2**31 - 1  # what a flatbuffer can address


class Instruction(enum.IntEnum):
    KERNEL = 1
    DELEGATE = 2
    MOVE = 3
    JUMP = 4
    FREE = 5
