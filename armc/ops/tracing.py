"""Runs torch code on `Traced` tensors, and turns each ATen call into primitives or portable kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from armc.core.dag import ordered
from armc.core.errors import Refusal, Untraceable
from armc.core.torch_private import OpOverload, decompositions, is_composite, pytree, schema
from armc.ir.graph import TRACER, Node, Traced, node_of
from armc.ops.portable import Portable, kernel_for, portable
from armc.ops.registry import CONVERSIONS, ON_PAIRS
from armc.ops.tables import as_table
from armc.targets import Target


def active() -> "Tracer":
    tracer: Tracer = TRACER.get()
    return tracer


def on_cpu(refusal: Refusal) -> contextlib.AbstractContextManager[None]:
    """What is traced inside becomes portable kernels, for this reason."""
    return Tracer(active().target, quantized=False, refusal=refusal).tracing()


def functional_form(func: OpOverload) -> OpOverload | None:
    """`add` for `add_`."""
    name = func.overloadpacket.__name__
    plain = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None) if plain != name and func.namespace == "aten" else None
    if packet is None or torch.Tag.inplace_view in func.tags:
        return None
    types = [str(argument.type) for argument in schema(func).arguments]
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((op for op in overloads if [str(argument.type) for argument in schema(op).arguments] == types), None)


class Tracer:
    """With a `refusal`, everything that is traced stays on the CPU for that reason."""

    def __init__(self, target: Target, *, quantized: bool, refusal: Refusal | None = None) -> None:
        self.target, self.quantized, self.refusal = target, quantized, refusal
        self.weight_scales: dict[int, tuple[Tensor, Tensor]] = {}  # of a model that arrives quantized, by storage
        self.pooled_from: dict[Node, Any] = {}  # for a max pool's indices, what an unpool needs to do without them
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
        if schema(func).is_mutable:
            return self._write(func, args, kwargs)
        result = self._convert(func, args, kwargs)
        if func.is_view and isinstance(args[0], Traced):
            base = args[0]
            base.aliases = base.aliases or [base]
            for view in pytree.tree_leaves(result):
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
        if any(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in pytree.tree_leaves(args)):
            return self._on_pairs(func, args, kwargs)
        if name == "nms":  # torchvision's, or another library's
            raise Untraceable(_NMS_REMEDY)
        conversion = CONVERSIONS.get(name) if func.namespace in ("aten", "quantized_decomposed") else None
        if conversion and conversion.function and (not refusal or conversion.is_direct):
            try:
                result = conversion.function(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            except Refusal as found:
                refusal = found
        table = None if refusal else as_table(func, args, kwargs, quantized=self.quantized)
        if table is not None:
            return table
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

    def _on_pairs(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """No target and no CPU kernel takes complex numbers, so each operator on them becomes real ones."""
        function = ON_PAIRS.get(func.overloadpacket.__name__)
        result = function(func, *args, **kwargs) if function else NotImplemented
        if result is NotImplemented:
            result = self._decompose(func, args, kwargs)
        if result is NotImplemented:
            raise Untraceable("armc has no form of it for complex numbers: apply it to their .real and .imag")
        return result

    def _decompose(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = (
            func,
            str([(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in pytree.tree_leaves((args, kwargs))]),
        )
        if call in self._open:
            return NotImplemented
        self._open.append(call)
        try:
            for decomposition in decompositions(func):
                try:
                    result = decomposition(*args, **kwargs)
                    if result is not NotImplemented:
                        return result
                except NotImplementedError:
                    continue
                except Untraceable:
                    if not kernel_for(func) and is_composite(func):
                        raise
        finally:
            self._open.pop()
        return NotImplemented


_ADVICE = "rewrite it with operators from `armc ops`, or move it to the firmware"
_NMS_REMEDY = (
    "its result has no fixed size. Suppress in the firmware, or zero the score of each box that a better one overlaps: "
    "scores * ~((torchvision.ops.box_iou(boxes, boxes) > threshold) & (scores[None] > scores[:, None])).any(1)"
)


def _has_fixed_shape(name: str, args: tuple[Any, ...]) -> bool:
    return name == "index" and not any(isinstance(x, Tensor) and x.dtype == torch.bool for x in args[1])


def _uses_cpu(result: Any, arguments: Any) -> bool:
    known = {leaf.node for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Traced)}
    made = ordered((leaf.node for leaf in pytree.tree_leaves(result) if isinstance(leaf, Traced)), known)
    return any(isinstance(node.op, Portable) for node in made)
