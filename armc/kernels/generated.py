"""A call of a kernel that `armc.codegen` writes for one layer. In the C, it takes the place of ExecuTorch's."""

from dataclasses import dataclass, field

from armc import codegen
from armc.c.code import Code
from armc.c.syntax import c_type
from armc.codegen.layers import Add, Divide, Extreme, Layer, Multiply
from armc.kernels.call import Call, Overlap
from armc.schedule import Tensor


@dataclass(eq=False)
class Generated(Call):
    name: str  # of the kernel that it replaces
    layer: Layer
    inputs: list[Tensor]
    out: Tensor
    family: str
    code: codegen.Kernel = field(init=False)
    scratch: list[Tensor] = field(init=False, default_factory=list)  # one or none

    def generate(self) -> None:
        """Once no more is fused into it."""
        self.code = codegen.generate(self.layer, self.family)
        self.scratch = [Tensor("int8", (self.code.scratch_bytes,))] if self.code.scratch_bytes else []

    @property
    def kernel(self) -> str:
        return self.name

    @property
    def reads(self) -> list[Tensor]:
        return self.inputs

    @property
    def writes(self) -> list[Tensor]:
        return [*self.scratch, self.out]

    def overlaps(self) -> list[Overlap]:
        if self.code.lead is None:
            return []
        is_elementwise = isinstance(self.layer, (Add, Multiply, Divide, Extreme))
        operands = [x for x in self.inputs if x.size == self.out.size] if is_elementwise else self.inputs[:1]
        return [Overlap(self.out, x, self.code.lead) for x in operands]

    def write_c(self, c: Code) -> None:
        inputs = [c.pointer(f"const {c_type(x.dtype)}", x) for x in self.inputs]
        results = [c.pointer(c_type(x.dtype), x) for x in (self.out, *self.scratch)]
        c.call_generated(self.code, *inputs, *results)
        c.spend(self.code.cost)
