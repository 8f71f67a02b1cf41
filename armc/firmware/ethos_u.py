"""A delegate as a call to Arm's core driver."""

import math

from armc.firmware.code import Code, Inexpressible
from armc.firmware.layout import CACHE_LINE
from armc.firmware.lives import Step
from armc.firmware.views import View, assign
from armc.pte import ethos_u
from armc.pte.program import Delegate, Storage, Tensor, aligned


def step_of(delegate: Delegate, args: list[Tensor]) -> Step:
    if delegate.backend != "EthosUBackend":
        raise Inexpressible("firmware has no such device")
    blocks, scratch = ethos_u.unpack(delegate.blob), ethos_u.scratch_size(delegate.blob)
    inputs, outputs = (ethos_u.ports(blocks, side) for side in ("inputs", "outputs"))
    for port, tensor in zip([*inputs, *outputs], args, strict=True):
        if math.prod(port[:7]) != tensor.nbytes or port[7] + tensor.nbytes > scratch:
            raise Inexpressible("one of its inputs or outputs is padded, or lies outside its scratch")
    return Step(args[: len(inputs)], args[len(inputs) :], scratch, [port[7] for port in (*inputs, *outputs)])


def write_call(c: Code, delegate: Delegate, step: Step) -> None:
    """A tensor that the layout put at its port needs no copy."""
    blocks, ports = ethos_u.unpack(delegate.blob), iter(step.ports)

    def port_for(tensor: Tensor) -> View:
        port = Tensor(tensor.dtype, tensor.shape, Storage(), dim_order=tensor.dim_order)
        c.layout.offsets[port] = next(ports)
        return View.of(port)

    for tensor in step.reads:
        assign(c, port_for(tensor), View.of(tensor))
    commands, weights = (
        c.constant(blocks["cmd_data"], "commands"),
        c.constant(blocks["weight_data"] or b"\0", "weights"),
    )
    scratch = aligned(step.scratch, CACHE_LINE)
    c.checked("NPU", "run_npu", commands, f"sizeof {commands}", weights, f"sizeof {weights}", scratch)
    for tensor in step.writes:
        assign(c, View.of(tensor), port_for(tensor))
