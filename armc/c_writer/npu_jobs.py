"""A delegate as a call to Arm's core driver."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from armc.c.code import CACHE_LINE, Code, Inexpressible
from armc.c.views import View, assign
from armc.pte import ethos_u
from armc.schedule import DelegateCall, Storage, Tensor, aligned


class Job(NamedTuple):
    scratch_bytes: int
    inputs: Sequence[int]  # where in the scratch each has to be
    outputs: Sequence[int]


def job_of(step: DelegateCall) -> Job:
    if step.delegate.backend != "EthosUBackend":
        raise Inexpressible("firmware has no such device")
    blocks, scratch = ethos_u.unpack(step.delegate.blob), ethos_u.scratch_size(step.delegate.blob)
    inputs, outputs = (ethos_u.ports(blocks, side) for side in ("inputs", "outputs"))
    for port, tensor in zip([*inputs, *outputs], step.tensors, strict=True):
        if math.prod(port[:7]) != tensor.nbytes or port[7] + tensor.nbytes > scratch:
            raise Inexpressible("one of its inputs or outputs is padded, or lies outside its scratch")
    return Job(scratch, [port[7] for port in inputs], [port[7] for port in outputs])


def write_call(c: Code, step: DelegateCall) -> None:
    """A tensor that the layout put at its port needs no copy."""
    blocks, job = ethos_u.unpack(step.delegate.blob), job_of(step)

    def port_for(tensor: Tensor, offset: int) -> View:
        port = Tensor(tensor.dtype, tensor.shape, Storage(), dim_order=tensor.dim_order)
        c.layout.offsets[port.storage] = offset
        return View.of(port)

    for tensor, offset in zip(step.inputs, job.inputs, strict=True):
        assign(c, port_for(tensor, offset), View.of(tensor))
    commands, weights = (
        c.constant(blocks["cmd_data"], "commands"),
        c.constant(blocks["weight_data"] or b"\0", "weights"),
    )
    scratch = aligned(job.scratch_bytes, CACHE_LINE)
    c.checked("NPU", "run_npu", commands, f"sizeof {commands}", weights, f"sizeof {weights}", scratch)
    for tensor, offset in zip(step.outputs, job.outputs, strict=True):
        assign(c, View.of(tensor), port_for(tensor, offset))
