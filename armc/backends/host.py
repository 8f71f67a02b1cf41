"""What the CPU does in a method: kernel calls, calls to delegates, and a conversion wherever two units meet."""

from collections.abc import Callable, Sequence

import torch

from armc import kernels
from armc.backends import cortex_m
from armc.backends.emitter import Emitter, constant, dtype_name
from armc.backends.lower import Region, port_dtype
from armc.backends.place import Placement
from armc.core.dag import EDGE, ordered
from armc.core.errors import ArmcError, AtTheEdge, Refusal, Untraceable
from armc.core.qparams import QParams
from armc.ir.flow import Enter
from armc.ir.graph import Input, Node, Op, Traced, node_of
from armc.kernels import conversions
from armc.ops.portable import Call, Portable
from armc.ops.prequantized import Dequantize, Quantize, Requantize
from armc.ops.tracing import Tracer
from armc.ops.views import Reshape
from armc.options import Options
from armc.schedule import SCALAR_TYPES, DelegateCall, Role, Step, Tensor

# A sixteenth of where Helium's quantize first wraps around, since samples may be louder than calibration's.
_SAFE_STEPS = {"int8": 2**15 / 16, "int16": 3 * 2**22 / 16}


def _clipping_qparams(node: Node, qparams: QParams) -> QParams | None:
    """A scale to pass through first, if the tensor may lie so far off its own that `cortex_m::`'s kernel wraps around.

    To int16 with no zero point, the kernel saturates all but one band of negative steps. A negative scale turns
    that band away from masks.
    """
    low, high = node.plan.seen or (0.0, 0.0)
    if not node.plan.is_mask and max(-low, high) < _SAFE_STEPS[qparams.dtype] * qparams.scale:
        return None
    step = qparams.scale / 128 if qparams.dtype == "int8" else qparams.scale  # the reach is then 256 steps of int8
    return QParams("int16", -step if node.plan.is_mask or -low >= high else step)


def _conversion_arguments(qparams: QParams) -> tuple[float, int, int, int, int]:
    return float(qparams.scale), qparams.zero_point, *qparams.limits, SCALAR_TYPES[qparams.dtype][0]


OwnForm = Callable[["Host", Node], None]
_OWN_FORMS: dict[type[Op], OwnForm] = {}


def only_in_c(kind: type[Op]) -> Callable[[OwnForm], OwnForm]:
    """Registers how a Cortex-M's C runs a primitive that the .pte runs in float.

    The function appends its steps to the host's method, and puts the node's result among `reals` or `stores`.
    """

    def register(form: OwnForm) -> OwnForm:
        _OWN_FORMS[kind] = form
        return form

    return register


class Host(Emitter):
    """A node has up to two forms: `real`, in the model's own type, and `stored`, as delegates and kernels take it."""

    def __init__(self, placement: Placement, options: Options, *, for_pte: bool) -> None:
        """`for_pte` keeps to the kernels that ExecuTorch has."""
        super().__init__()
        self.placement, self.options, self.for_pte = placement, options, for_pte
        self.reals: dict[Node, Tensor] = {}
        self.stores: dict[Node, Tensor] = {}
        self.calls: dict[Call, list[Tensor]] = {}

    def real(self, node: Node) -> Tensor:
        if node not in self.reals:
            self.reals[node] = self._make_real(node)
        return self.reals[node]

    def stored(self, node: Node) -> Tensor:
        if node not in self.stores:
            self.stores[node] = self._make_stored(node)
        return self.stores[node]

    def simultaneous(self, updates: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Those that change their buffer, in a form in which none reads a buffer that another has overwritten."""
        changes = {buffer: new for buffer, new in updates.items() if new.storage is not buffer.storage}
        written = {buffer.storage for buffer in changes}
        return {buffer: self.copy(new, new.dtype) if new.storage in written else new for buffer, new in changes.items()}

    def _make_real(self, node: Node) -> Tensor:
        if node.is_constant:
            return constant(node.example)
        if node not in self.stores:
            if isinstance(node.op, (Reshape, Enter)) or node.op == Requantize():
                return self.real(node.inputs[0]).view(node.shape)
            if isinstance(node.op, Quantize):
                return self.with_qparams(node.inputs[0], node.op.qparams)
        stored = self.stored(node)
        if stored.dtype == dtype_name(node.dtype):
            return stored
        return self._dequantized(stored, node.qparams) if node.is_float else self.copy(stored, dtype_name(node.dtype))

    def _make_stored(self, node: Node) -> Tensor:
        if node.is_constant:
            return constant(node.qparams.encode(node.example.numpy()))
        if node not in self.reals:
            if isinstance(node.op, (Reshape, Enter)):
                return self.stored(node.inputs[0]).view(node.shape)
            if isinstance(node.op, Requantize):
                return self.with_qparams(node.inputs[0], node.qparams)
            if isinstance(node.op, Dequantize):
                return self.real(node.inputs[0])
        real = self.real(node)
        if real.dtype == port_dtype(node):
            return real
        return self._quantize(node, node.qparams) if node.is_float else self.copy(real, port_dtype(node))

    def with_qparams(self, node: Node, qparams: QParams) -> Tensor:
        return self.stored(node) if node.qparams == qparams else self._quantize(node, qparams)

    def _quantize(self, node: Node, qparams: QParams) -> Tensor:
        real = self.real(node)
        clipping = _clipping_qparams(node, qparams) if self.options.has_cortex_m_edges else None
        if clipping:
            real = self._dequantized(self._quantized(real, clipping), clipping)
        return self._quantized(real, qparams)

    def _quantized(self, real: Tensor, qparams: QParams) -> Tensor:
        kernel = conversions.Quantize if self.options.has_cortex_m_edges else conversions.PortableQuantize
        out = Tensor(qparams.dtype, real.shape)
        self.method.steps.append(kernel(real, *_conversion_arguments(qparams), out))
        return out

    def _dequantized(self, stored: Tensor, qparams: QParams) -> Tensor:
        arguments, out = _conversion_arguments(qparams), Tensor("float32", stored.shape)
        if self.options.has_cortex_m_edges:
            self.method.steps.append(conversions.Dequantize(stored, *arguments, out))
        else:
            self.method.steps.append(conversions.PortableDequantize(stored, *arguments, None, out))
        return out

    def run_region(self, region: Region) -> None:
        outputs = {value: Tensor(value.dtype, value.shape) for value in region.graph.outputs}
        if region.compiled:
            inputs = [
                self.stored(node).view(port.shape)
                for node, port in zip(region.inputs, region.graph.inputs, strict=True)
            ]
            self.method.steps.append(DelegateCall(region.compiled.delegate, inputs, list(outputs.values())))
        for node, value in region.results.items():
            self.stores[node] = (self.stored(region.passed[node]) if node in region.passed else outputs[value]).view(
                node.shape
            )

    def run_node(self, node: Node) -> None:
        """Its operands are converted first, so that its own steps are the last ones."""
        placement, steps = self.placement, self.method.steps
        has_kernel = node in placement.on_kernels and not (self.for_pte and node in placement.only_in_c)
        first = len(steps)
        if self._has_own_form(node):
            _OWN_FORMS[type(node.op)](self, node)
        elif has_kernel:
            operands = [self.stored(x) for x in node.inputs]
            first = len(steps)
            self.stores[node] = cortex_m.substitute(self._kernels(), node, operands)
        elif node in placement.on_quantized:
            operands = [self._quantized_operand(node, x) for x in node.inputs]
            first = len(steps)
            operands = [self._requantized(node, *pair) for pair in zip(node.inputs, operands, strict=True)]
            self.stores[node] = self._trace(node, operands)
        elif not node.op.is_view:
            operands = [self.real(x) for x in node.inputs]
            first = len(steps)
            run = self._call if isinstance(node.op, Portable) else self._trace
            self.reals[node] = run(node, operands)
        self._attribute(steps[first:], node)

    def _has_own_form(self, node: Node) -> bool:
        return type(node.op) in _OWN_FORMS and self.options.resolved_target.core is not None and not self.for_pte

    def _kernels(self) -> cortex_m.Kernels:
        assert self.options.core
        return cortex_m.Kernels(self, self.options.core)

    def _quantized_operand(self, node: Node, operand: Node) -> Tensor:
        if operand not in node.op.carried(node):
            return self.real(operand)
        return constant(node.qparams.encode(operand.example.numpy())) if operand.is_constant else self.stored(operand)

    def _requantized(self, node: Node, operand: Node, tensor: Tensor) -> Tensor:
        """With the scale and zero point of the node that carries its values."""
        if operand not in node.op.carried(node) or operand.is_constant or operand.qparams == node.qparams:
            return tensor
        if self.for_pte and "int16" in (operand.qparams.dtype, node.qparams.dtype):
            return self.with_qparams(operand, node.qparams)
        return cortex_m.requantize(self._kernels(), cortex_m.Quantized(tensor, operand.qparams), node.qparams).tensor

    def _attribute(self, steps: Sequence[Step], node: Node) -> None:
        """The steps are the node's own work. A copy among them is a conversion, unless copying is all that it does."""
        if self._has_own_form(node):
            role = Role.LAYER
        elif self.for_pte and node in self.placement.only_in_c:
            role = Role.FALLBACK
        elif isinstance(self.placement.refusals.get(node), AtTheEdge):
            role = Role.CONVERSION
        elif self.placement.falls_back(node, self.options.resolved_target):
            role = Role.FALLBACK
        else:
            role = Role.LAYER
        work = [step for step in steps if isinstance(step, kernels.Call) and not step.only_converts]
        for step in steps:
            step.origin = next(iter(node.origins), EDGE)
            step.role = role if step in work or (role == Role.FALLBACK and not work) else Role.CONVERSION

    def _call(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        call = node.op.call
        if call not in self.calls:
            unknown = [dtype for dtype, _ in call.results if dtype_name(dtype) not in SCALAR_TYPES]
            if unknown:
                raise ArmcError(
                    f"{', '.join(map(str, node.origins[:1]))} gives {unknown[0]}, which armc does not support"
                )
            self.calls[call] = [Tensor(dtype_name(dtype), shape) for dtype, shape in call.results]
            args, kwargs = call.arguments(tuple(operands))
            self.portable(call.func, args, kwargs, self.calls[call])
        return self.calls[call][node.op.result]

    def _trace(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        """A primitive's float form is torch code, so tracing it gives its portable kernels."""
        examples = [
            x.example if dtype_name(x.dtype) == t.dtype else torch.zeros(t.shape, dtype=getattr(torch, t.dtype))
            for x, t in zip(node.inputs, operands, strict=True)
        ]
        tensors = {Node(Input(""), (), example): tensor for example, tensor in zip(examples, operands, strict=True)}
        try:
            with Tracer(self.options.resolved_target, quantized=False, refusal=Refusal("")).tracing():
                result = node_of(node.op.evaluate(*map(Traced, tensors)))
        except Untraceable as error:
            place, reason = ", ".join(map(str, node.origins[:1])), self.placement.refusals.get(node)
            advice = f".\nTo mend it, {reason.advice}." if reason and reason.advice else ""
            raise ArmcError(f"{place} cannot be compiled: {reason}, and {error}{advice}") from error
        for step in ordered([result], set(tensors)):
            inputs = [tensors[x] for x in step.inputs]
            if isinstance(step.op, Portable):
                tensors[step] = self._call(step, inputs)
            else:
                tensors[step] = inputs[0].view(step.shape) if inputs else constant(step.example)
        return tensors[result]
