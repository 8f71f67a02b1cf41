"""Branches and loops as ExecuTorch's one jump, which is taken if its condition is false.

    jump condition, A                flag = condition; variables = first values
    the true branch                  A: jump flag, B
    jump False, B                    the body; flag = again; variables = next values
 A: the false branch                    jump False, A
 B:                               B:

So each branch lies between one forward jump and that jump's destination, which is how the report finds it.
"""

from dataclasses import dataclass

from armc.backends.emitter import constant, dtype_name
from armc.backends.host import Host
from armc.backends.lower import port_dtype
from armc.backends.place import Boundary
from armc.ir.flow import Flow
from armc.ir.graph import Node
from armc.schedule import Jump, Tensor


@dataclass
class _OpenFlow:
    buffers: dict[Node, Tensor]  # for each merge and variable
    flag: Tensor
    reals: dict[Node, Tensor]  # the forms that exist whichever branch runs
    stores: dict[Node, Tensor]
    jump: int = 0  # where the current branch's is


class Jumps:
    def __init__(self, host: Host) -> None:
        self.host, self.steps = host, host.method.steps
        self.flows: dict[Flow, _OpenFlow] = {}

    def open(self, at: Boundary) -> None:
        host, flow = self.host, at.flow
        if at.branch.when:
            flag, buffers = host.real(flow.condition), _buffers(flow)
            if flow.fork.is_loop:
                flag = host.copy(flag, flag.dtype)
                self._assign({buffers[gate]: self._form(first, gate) for gate, (first, _) in _carried(flow).items()})
            self.flows[flow] = _OpenFlow(buffers, flag, dict(host.reals), dict(host.stores))
        known = self.flows[flow]
        self.steps.append(Jump(known.flag if at.branch.when else False))
        if not at.branch.when:
            self._aim_here(known.jump)
        known.jump = len(self.steps) - 1
        self._publish({gate: known.buffers[gate] for gate in (flow.variables if flow.fork.is_loop else ())})

    def close(self, at: Boundary) -> None:
        host, flow, known = self.host, at.flow, self.flows[at.flow]
        if flow.fork.is_loop:
            updates = {known.buffers[gate]: self._form(new, gate) for gate, (_, new) in _carried(flow).items()}
            self._assign(host.simultaneous(updates | {known.flag: host.real(flow.again)}))
            self.steps.append(Jump(False, known.jump))
        else:
            results = {known.buffers[gate]: self._form(gate.inputs[2 - at.branch.when], gate) for gate in flow.merges}
            self._produce_in_place(results, known.jump)
            self._assign({buffer: result for buffer, result in results.items() if result.storage is not buffer.storage})
        self._aim_here(known.jump)
        host.reals, host.stores = dict(known.reals), dict(known.stores)
        if flow.fork.is_loop or not at.branch.when:
            self._publish({gate: known.buffers[gate] for gate in flow.merges})

    def _aim_here(self, place: int) -> None:
        jump = self.steps[place]
        assert isinstance(jump, Jump)
        jump.destination = len(self.steps)

    def _form(self, value: Node, gate: Node) -> Tensor:
        """As the gate's buffer holds it."""
        if _is_real(gate):
            return self.host.real(value)
        if value.is_constant:
            return constant(gate.qparams.encode(value.example.numpy()).astype(port_dtype(gate)))
        return self.host.with_qparams(value, gate.qparams)

    def _publish(self, buffers: dict[Node, Tensor]) -> None:
        for gate, buffer in buffers.items():
            (self.host.reals if _is_real(gate) else self.host.stores)[gate] = buffer

    def _produce_in_place(self, results: dict[Tensor, Tensor], start: int) -> None:
        """A result that the branch itself computes needs no copy."""
        method = self.host.method
        before = (x for each in self.steps[:start] for x in each.tensors)
        taken = {x.storage for x in (*method.inputs, *method.state, *before, *results)}
        inside = [x for each in self.steps[start:] for x in each.tensors]
        for buffer, result in results.items():
            old = result.storage
            if old not in taken and old.arena is not None:
                for tensor in (x for x in (result, *inside) if x.storage is old):
                    tensor.storage = buffer.storage

    def _assign(self, values: dict[Tensor, Tensor]) -> None:
        for buffer, value in values.items():
            self.host.copy_into(value.view(buffer.shape), buffer)


def _carried(flow: Flow) -> dict[Node, tuple[Node, Node]]:
    """The first and next value of each variable of a loop, and of each result."""
    return flow.variables | {gate: (gate.inputs[2], gate.inputs[1]) for gate in flow.merges}


def _buffers(flow: Flow) -> dict[Node, Tensor]:
    """A loop's result is its variable's buffer, if both are stored alike."""
    sources = _carried(flow) if flow.fork.is_loop else {gate: gate for gate in flow.merges}
    made: dict[object, Tensor] = {}
    buffers = {}
    for gate, source in sources.items():
        dtype = dtype_name(gate.dtype) if _is_real(gate) else port_dtype(gate)
        buffers[gate] = made.setdefault((source, dtype, gate.qparams), Tensor(dtype, gate.shape))
    return buffers


def _is_real(gate: Node) -> bool:
    """Values that the CPU computes or reads in the model's own type gain nothing from being rounded on the way."""
    makers = [x for value in gate.op.carried(gate) for x in (value, *value.inputs[: value.op.is_view])]
    return any(node.plan.refusal for node in (gate, *makers, *(() if gate.inputs else gate.users)))
