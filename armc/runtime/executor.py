"""Runs a .pte on the host as a board would: in its planned arenas, one step after another.

A CPU kernel runs on its own reference if it has one, or else on PyTorch or on ExecuTorch's Python references.
"""

import importlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from armc.core.errors import ArmcError, first_line
from armc.core.torch_private import TorchDispatchMode, call_explicit_kernel, schema
from armc.kernels import Call
from armc.runtime.delegates import Runner
from armc.schedule import DTYPES, MAX_ITERATIONS, SHARED_ARENA, Delegate, DelegateCall, Jump, Schedule, Tensor

MAX_ARENA_BYTES = 2**32


class Executor:
    def __init__(
        self, method: Schedule, runner_of: Callable[[Delegate], Runner], shared: torch.Tensor | None = None
    ) -> None:
        """`shared` is the arena in which an earlier method keeps the state."""
        if sum(method.arenas) > MAX_ARENA_BYTES:
            raise ArmcError(f"the program plans {sum(method.arenas):,} bytes of memory, more than armc runs on a host")
        self.method, self.runners = method, {delegate: runner_of(delegate) for delegate in method.delegates}
        # A board's RAM is not zeroed, so neither is this.
        self.arenas = [torch.full((size,), 0x7F, dtype=torch.uint8) for size in method.arenas]
        if shared is not None:
            self.arenas[SHARED_ARENA] = shared
        self._entered = Counter[int]()  # how often the last call went on at each step after a jump
        self.tensors = {tensor: self._allocate(tensor) for tensor in method.tensors}

    def _allocate(self, tensor: Tensor) -> torch.Tensor:
        storage, order = tensor.storage, tensor.dim_order or range(len(tensor.shape))
        if storage.arena is None:
            raw = torch.zeros(tensor.nbytes, dtype=torch.uint8)
        else:
            raw = self.arenas[storage.arena][storage.offset : storage.offset + tensor.nbytes]
        if storage.data:
            raw.copy_(torch.frombuffer(bytearray(storage.data), dtype=torch.uint8)[: tensor.nbytes])
        stored = raw.view(getattr(torch, tensor.dtype)).reshape([tensor.shape[axis] for axis in order])
        return stored.permute([list(order).index(axis) for axis in range(len(order))])

    def _as_stored(self, tensor: Tensor) -> torch.Tensor:
        return self.tensors[tensor].permute(tensor.dim_order or list(range(len(tensor.shape))))

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(each) for each in value]
        return self.tensors[value] if isinstance(value, Tensor) else value

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for port, tensor in zip(self.method.inputs, inputs, strict=True):
            self.tensors[port].copy_(tensor)
        at = iterations = 0
        self._entered.clear()
        while at < len(self.method.steps):
            step, at = self.method.steps[at], at + 1
            if isinstance(step, Jump):
                if not torch.as_tensor(self._value(step.condition)).all():
                    iterations += step.destination < at
                    at = step.destination
                self._entered[at] += 1
                if iterations > MAX_ITERATIONS:
                    raise ArmcError(
                        f"a loop in {self.method.name} has not ended after {MAX_ITERATIONS:,} iterations. "
                        "Rounding can keep a condition true for ever: bound the loop with a counter too."
                    )
            elif isinstance(step, DelegateCall):
                self._call_delegate(self.runners[step.delegate], step.tensors)
            elif isinstance(step, Call):
                self._call_kernel(step)
            else:
                raise ArmcError("the program moves or frees values, which armc does not run")
        return [torch.as_tensor(self._value(each)).clone() for each in self.method.outputs]

    @property
    def branch_counts(self) -> list[int]:
        """How often the last call entered each branch, and each loop's body."""
        return [self._entered[branch.start] for branch in self.method.branches]

    @property
    def arms_taken(self) -> list[bool]:
        return [count > 0 for count in self.branch_counts]

    def _call_delegate(self, runner: Runner, args: list[Tensor]) -> None:
        stored = [self._as_stored(arg) for arg in args]
        count = runner.input_count
        results = runner([np.ascontiguousarray(each.numpy()) for each in stored[:count]])
        if [each.nbytes for each in results] != [each.nbytes for each in stored[count:]]:
            raise ArmcError("a delegate's outputs are not those that the program takes from it")
        for target, result in zip(stored[count:], results, strict=True):
            target.copy_(torch.from_numpy(result.reshape(-1)).view(target.dtype).reshape(target.shape))

    def _call_kernel(self, call: Call) -> None:
        try:
            with np.errstate(all="ignore"):
                results = call.reference(lambda tensor: self._as_stored(tensor).numpy())
            if results is None:
                _run_kernel(call.kernel, self._value(call.args))
                return
            for tensor, result in zip(call.writes[-len(results) :], results, strict=True):
                stored = self._as_stored(tensor).numpy()
                stored[...] = result.reshape(stored.shape)
        except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise ArmcError(f"{call.kernel} failed on the host: {first_line(error)}") from error


def _run_kernel(kernel: str, args: list[Any]) -> None:
    space, _, rest = kernel.partition("::")
    name, _, overload = rest.partition(".")
    result = args[-1]
    if name == "et_view":
        result.copy_(args[0].reshape(result.shape))
    elif name in ("_to_dim_order_copy", "_clone_dim_order"):
        result.copy_(args[0])
    elif space == "aten":
        _call(getattr(getattr(torch.ops.aten, name), overload or "default"), args)
    else:
        # Only another compiler's program has such a kernel, and importing these takes seconds.
        importlib.import_module("executorch.backends.cortex_m.ops.operators")
        reference = getattr(getattr(torch.ops, space), name).default
        with _IntegerConvolutions():
            result.copy_(_call(reference, args).reshape(result.shape))


class _IntegerConvolutions(TorchDispatchMode):
    """The references convolve int32, which PyTorch cannot dilate. Doubles hold the same sums exactly."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "cortex_m":
            with self:
                return call_explicit_kernel(func, *args, **(kwargs or {}))
        if func in (torch.ops.aten.convolution.default, torch.ops.aten.conv2d.default) and args[0].dtype == torch.int32:
            return func(*(x.double() if isinstance(x, torch.Tensor) else x for x in args)).round().int()
        return func(*args, **(kwargs or {}))


def _call(op: Any, args: list[Any]) -> Any:
    positional, named = [], {}
    for formal, value in zip(schema(op).arguments, args, strict=False):
        if "ScalarType" in str(formal.real_type) and value is not None:
            value = getattr(torch, DTYPES[value])
        elif "MemoryFormat" in str(formal.real_type):
            value = None
        if formal.kwarg_only:
            named[formal.name] = value
        else:
            positional.append(value)
    return op(*positional, **named)
