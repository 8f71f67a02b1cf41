"""Runs torch code on `Traced` tensors, and turns each ATen call into primitives or portable kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from armc.core.dag import ordered
from armc.core.errors import Refusal, Untraceable
from armc.ir.graph import TRACER, Traced, node_of
from armc.ops.portable import Portable, kernel_for, portable
from armc.ops.registry import CONVERSIONS
from armc.ops.tables import as_table
from armc.targets import Target


def active() -> "Tracer":
    tracer: Tracer = TRACER.get()
    return tracer


def functional_form(func: OpOverload) -> OpOverload | None:
    """`add` for `add_`."""
    name = func.overloadpacket.__name__
    plain = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None) if plain != name and func.namespace == "aten" else None
    if packet is None or torch.Tag.inplace_view in func.tags:
        return None
    types = [str(argument.type) for argument in func._schema.arguments]
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((op for op in overloads if [str(argument.type) for argument in op._schema.arguments] == types), None)


class Tracer:
    """With a `refusal`, everything that is traced stays on the CPU for that reason."""

    def __init__(self, target: Target, *, quantized: bool, refusal: Refusal | None = None) -> None:
        self.target, self.quantized, self.refusal = target, quantized, refusal
        self.weight_scales: dict[int, tuple[Tensor, Tensor]] = {}  # of a model that arrives quantized, by id()
        self._open: list[tuple[OpOverload, str]] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = TRACER.set(self)
        try:
            with torch.inference_mode():  # composite operators then arrive whole
                yield
        finally:
            TRACER.reset(token)

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func._schema.is_mutable:
            return self._write(func, args, kwargs)
        result = self._convert(func, args, kwargs)
        if func.is_view and isinstance(base := args[0], Traced):
            base.aliases = base.aliases or [base]
            for view in tree_leaves(result):
                if isinstance(view, Traced) and view is not base:
                    view.aliases = base.aliases
                    base.aliases.append(view)
        return result

    def _write(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In-place steps inside PyTorch's decompositions. The model's own are gone by now."""
        written, plain = args[0], functional_form(func)
        result = plain(*args, **kwargs) if plain and isinstance(written, Traced) else None
        if not isinstance(result, Traced):
            raise NotImplementedError(f"{func} writes to a constant")
        written.node = node_of(result.to(written.dtype))
        for alias in written.aliases:
            alias.is_stale = alias is not written
        return written

    def _convert(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, refusal = func.overloadpacket.__name__, self.refusal
        if any(isinstance(x, Traced) and x.is_complex() for x in args):
            refusal = Refusal("it works on complex numbers")
        conversion = CONVERSIONS.get(name) if func.namespace in ("aten", "quantized_decomposed") else None
        if conversion and conversion.function and (not refusal or conversion.family in _NO_KERNEL_NEEDED):
            try:
                if (result := conversion.function(*args, **kwargs)) is not NotImplemented:
                    return result
            except Refusal as found:
                refusal = found
        if not refusal and (result := as_table(func, args, kwargs, quantized=self.quantized)) is not None:
            return result
        if torch.Tag.dynamic_output_shape in func.tags and not _has_fixed_shape(name, args):
            raise Untraceable(f"the shape of {name}'s result depends on the data, and a .pte needs static shapes")
        if torch.Tag.data_dependent_output in func.tags:
            raise Untraceable("a tensor's value is read into Python (.item(), int(), if), which a .pte cannot do")
        reason = refusal or Refusal(f"{self.target.name} has no operator for {name}", _ADVICE)
        if refusal and kernel_for(func):
            return portable(func, args, kwargs, reason)
        result = self._decompose(func, args, kwargs)
        if kernel_for(func) and (result is NotImplemented or _uses_cpu(result, (args, kwargs))):
            return portable(func, args, kwargs, reason)
        if result is NotImplemented:
            why = (
                ", and ".join(filter(None, (refusal.reason, "ExecuTorch has no CPU kernel for it"))) if refusal else ""
            )
            raise Untraceable(why or f"neither {self.target.name} nor ExecuTorch's CPU kernels can run {func}")
        return result

    def _decompose(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = (func, str([(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves((args, kwargs))]))
        if call in self._open:
            return NotImplemented
        self._open.append(call)
        try:
            for decomposition in _decompositions(func):
                try:
                    if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                        return result
                except NotImplementedError:
                    continue
                except Untraceable:
                    if not kernel_for(func) and _is_composite(func):
                        raise
        finally:
            self._open.pop()
        return NotImplemented


_ADVICE = "rewrite it with operators from `armc ops`, or move it to the firmware"
_NO_KERNEL_NEEDED = ("views", "prequantized")


def _is_composite(func: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"))


def _decompositions(func: OpOverload) -> Iterator[Callable[..., Any]]:
    from torch._decomp import decomposition_table

    if _is_composite(func):
        yield functools.partial(func._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    if func in decomposition_table:
        yield decomposition_table[func]


def _has_fixed_shape(name: str, args: tuple[Any, ...]) -> bool:
    return name == "index" and not any(isinstance(x, Tensor) and x.dtype == torch.bool for x in args[1])


def _uses_cpu(result: Any, arguments: Any) -> bool:
    known = {leaf.node for leaf in tree_leaves(arguments) if isinstance(leaf, Traced)}
    made = ordered((leaf.node for leaf in tree_leaves(result) if isinstance(leaf, Traced)), known)
    return any(isinstance(node.op, Portable) for node in made)
