"""From the placed graphs to their schedules."""

from collections.abc import Sequence

from armc.backends import spectra  # noqa: F401  (it registers its forms)
from armc.backends.emitter import dtype_name
from armc.backends.host import Host
from armc.backends.jumps import Jumps
from armc.backends.lower import Region
from armc.backends.place import Boundary, Placement
from armc.ir import module as ir
from armc.kernels import Call, Portable
from armc.options import Options
from armc.pte import arenas
from armc.schedule import Role, Schedule, Tensor


def package(module: ir.Module, placements: Sequence[Placement], options: Options) -> list[Schedule]:
    def schedules(*, for_pte: bool) -> list[Schedule]:
        pairs = zip(module.methods, placements, strict=True)
        found = [_method(source, Host(placement, options, for_pte=for_pte)) for source, placement in pairs]
        arenas.plan_program(found)
        return found

    methods = schedules(for_pte=False)
    if any(isinstance(step, Call) and step.is_only_in_c for method in methods for step in method.steps):
        for method, twin in zip(methods, schedules(for_pte=True), strict=True):
            method.in_pte = twin
    for source in module.methods:
        methods += _parameter_methods(source, f"{source.name}_" if len(module.methods) > 1 else "")
    return methods


def _method(source: ir.Method, host: Host) -> Schedule:
    placement, graph = host.placement, source.graph
    method = host.method
    method.name = source.name
    for node in graph.inputs:
        host.reals[node] = Tensor(dtype_name(node.dtype), node.shape)
    method.inputs = [host.reals[node] for node in graph.inputs[: len(source.inputs)]]
    method.state = buffers = [host.reals[read] for read, _ in source.state_nodes]
    for state, tensor in zip(source.states, buffers, strict=True):
        initial = state.initial.numpy()
        tensor.name, tensor.storage.data = (
            state.name,
            (state.qparams.encode(initial) if state.qparams else initial).tobytes(),
        )
    jumps = Jumps(host)
    for step in placement.steps:
        if isinstance(step, Region):
            host.run_region(step)
        elif not isinstance(step, Boundary):
            host.run_node(step)
        elif step.opens:
            jumps.open(step)
        else:
            jumps.close(step)

    # An output needs bytes of its own.
    taken = {tensor.storage for tensor in (*method.inputs, *buffers)}
    for node in graph.outputs[: len(source.outputs)]:
        tensor = host.real(node)
        tensor = host.copy(tensor, tensor.dtype) if tensor.storage in taken or tensor.storage.arena is None else tensor
        taken.add(tensor.storage)
        method.outputs.append(tensor)
    updates = {buffer: host.real(write) for buffer, (_, write) in zip(buffers, source.state_nodes, strict=True)}
    for buffer, update in host.simultaneous(updates).items():
        method.steps.append(Portable("aten::copy_", [buffer, update, False, buffer]))
    for call in method.steps:
        if isinstance(call, Call) and call.origin is None:  # it serves no operator of the model
            call.role = Role.CONVERSION
    return method


def _parameter_methods(source: ir.Method, prefix: str) -> list[Schedule]:
    """Firmware can ask the program for its scales and zero points, stripped or not."""
    sides: dict[str, Sequence[ir.Port | ir.State]] = {
        "input": source.inputs,
        "output": source.outputs,
        "state": source.states,
    }
    return [
        Schedule.constant(f"{prefix}{side}{index}_{name}", value)
        for side, ports in sides.items()
        for index, port in enumerate(ports)
        if port.qparams
        for name, value in (("scale", port.qparams.scale), ("zp", port.qparams.zero_point))
    ]
