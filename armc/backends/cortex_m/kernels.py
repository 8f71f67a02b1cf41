"""How a kernel is called, and the table of substitutions."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from armc.backends.emitter import Emitter
from armc.codegen.rescaling import quick_multipliers
from armc.core.errors import Refusal, at_most
from armc.core.qparams import INT8, QParams, fixed_point
from armc.ir.graph import Op, Shape
from armc.kernels import Call, Kernel
from armc.pte import arenas
from armc.schedule import Tensor
from armc.targets import Core
from armc.tosa.autotuner import MARGIN, SCRATCH_WEIGHT

NO_CLAMP = (-128, 127)


@dataclass(frozen=True)
class Quantized:
    tensor: Tensor
    qparams: QParams

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def view(self, *shape: int) -> "Quantized":
        rest = self.tensor.size // max(abs(math.prod(shape)), 1)
        return replace(self, tensor=self.tensor.view(tuple(rest if size == -1 else size for size in shape)))


def result(shape: Sequence[int], qparams: QParams = INT8) -> Tensor:
    return Tensor(qparams.dtype, tuple(shape))


Form = Callable[["Kernels", Quantized], Quantized]


@dataclass
class Kernels:
    emitter: Emitter
    core: Core

    def call(self, kernel: Kernel, qparams: QParams) -> Quantized:
        """Gives its result. Raises Refusal."""
        kernel.prepare(self.core.family)
        self.emitter.method.steps.append(kernel)
        return Quantized(kernel.out, qparams)

    def move(self, name: str, args: Sequence[Any], shape: Sequence[int], qparams: QParams) -> Quantized:
        """A call of a portable kernel that only moves values."""
        return Quantized(self.emitter.call(name, args, qparams.dtype, shape), qparams)

    def rescale(self, factor: float, largest_sum: int) -> tuple[int, int]:
        """A multiplier and a shift, which is 0 if that will do: the generated kernels are then fastest."""
        quick = quick_multipliers([factor], [largest_sum], self.core.family)
        return multiplier_of(factor, largest_sum) if quick is None else (int(quick[0]), 0)

    def cheapest(self, forms: Sequence[Form], x: Quantized) -> Quantized:
        """Weighs each form's estimated instructions and its memory, as for an NPU. The first is the plain one."""
        if len(forms) == 1:
            return forms[0](self, x)
        best, lowest = forms[0], math.inf
        for form in forms:
            with contextlib.suppress(Refusal):
                price = self._price(form, x)
                if price < lowest * MARGIN:
                    best, lowest = form, price
        return best(self, x)

    def _price(self, form: Form, x: Quantized) -> float:
        trial = Kernels(Emitter(), self.core)
        form(trial, Quantized(result(x.shape, x.qparams), x.qparams))
        method = trial.emitter.method
        arenas.plan(method)
        calls = [step for step in method.steps if isinstance(step, Call)]
        count = sum(call.instructions(self.core.family) or math.inf for call in calls)
        return float(count * method.arenas[1] ** SCRATCH_WEIGHT)


Substitution = Callable[..., Quantized]
SUBSTITUTIONS: dict[type[Op], tuple[Substitution, str, str]] = {}


def substitutes(*kinds: type[Op], kernel: str, serves: str) -> Callable[[Substitution], Substitution]:
    def register(function: Substitution) -> Substitution:
        SUBSTITUTIONS.update(dict.fromkeys(kinds, (function, kernel, serves)))
        return function

    return register


def multiplier_of(factor: float, largest_operand: float = 0) -> tuple[int, int]:
    """Here a positive shift goes left. It comes before the product, and wraps around."""
    multiplier, shift = fixed_point(factor)
    at_most("its rescale's left shift", 31 - shift, min(max(31 - int(largest_operand).bit_length(), 0), 16))
    return (multiplier, 31 - shift) if shift <= 62 else (0, 0)
