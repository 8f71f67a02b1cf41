"""Between a job and a schedule: the printer that finds the job in a schedule, and the importer that makes one."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from armc.core.errors import ArmcError
from armc.kernels import Call, Portable
from armc.pte import arenas, ethos_u
from armc.schedule import SCALAR_TYPES, Delegate, DelegateCall, Role, Schedule, Step, Storage, Tensor
from armc.schedule.tensors import WORKING_ARENA
from armc.tflite.job import TYPES, Edge, Job, State, next_name

_COPIES = ("dim_order_ops::_clone_dim_order", "dim_order_ops::_to_dim_order_copy", "aten::copy_")
_SCRATCH_REGION = 1
_FAMILIES = {0: "u55", 1: "u65", 2: "u85"}


class NoSuchForm(ArmcError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"--tflite cannot write this program: {reason}. That file holds one job of the NPU and nothing else; "
            "--firmware and the .pte take more."
        )


def job_of(schedule: Schedule, edges: Sequence[Edge], fast_scratch_bytes: int) -> Job:
    """`edges` describe the inputs, the outputs and then the state, all but for their offsets. Raises NoSuchForm."""
    call = _only_npu_call(schedule)
    blocks = ethos_u.unpack(call.delegate.blob)
    before, sources = _sources(schedule.steps[: schedule.steps.index(call)]), _sources(schedule.steps)
    reads: dict[Storage, tuple[Tensor, int]] = {}
    for tensor, port in zip(call.inputs, ethos_u.ports(blocks, "inputs"), strict=True):
        source = before.get(tensor.storage, tensor.storage)
        if source in reads:
            raise NoSuchForm("the NPU needs two copies of one input")
        reads[source] = tensor, port[7]
    writes = {
        tensor.storage: (tensor, port[7])
        for tensor, port in zip(call.outputs, ethos_u.ports(blocks, "outputs"), strict=True)
    }

    def read(edge: Edge, tensor: Tensor) -> Edge:
        return _placed(edge, *reads.pop(tensor.storage)) if tensor.storage in reads else edge

    def written(edge: Edge, tensor: Tensor) -> Edge:
        source = sources.get(tensor.storage, tensor.storage)
        if source not in writes:
            raise NoSuchForm(f"{edge.name} is a constant or a copy of an input, which the NPU does not write")
        return _placed(edge, *writes[source])

    described = iter(edges)
    inputs = [read(next(described), tensor) for tensor in schedule.inputs]
    outputs = [written(next(described), tensor) for tensor in schedule.outputs]
    state = []
    for edge, tensor in zip(described, schedule.state, strict=True):
        new = written(replace(edge, name=next_name(edge.name)), tensor) if tensor.storage in sources else None
        state.append(State(read(edge, tensor), new, bytes(tensor.storage.data or tensor.nbytes)))
    if reads:
        raise NoSuchForm("the NPU takes a constant from the CPU")
    commands, weights = bytes(blocks["cmd_data"]), bytes(blocks["weight_data"])
    return Job(commands, weights, ethos_u.scratch_size(call.delegate.blob), fast_scratch_bytes, inputs, outputs, state)


def _only_npu_call(schedule: Schedule) -> DelegateCall:
    for step in schedule.steps:
        if not isinstance(step, DelegateCall) and not _is_copy(step):
            work = step.operator if isinstance(step, Call) else "a jump"
            raise NoSuchForm(f"the CPU runs {work} for {step.origin or 'an input, an output or a state'}")
    calls = [step for step in schedule.steps if isinstance(step, DelegateCall)]
    if len(calls) != 1 or calls[0].delegate.backend != "EthosUBackend":
        raise NoSuchForm(f"it has {len(calls) or 'no'} jobs for an Ethos-U")
    return calls[0]


def _is_copy(step: Step) -> bool:
    """Or a cast of whole numbers to or from PyTorch's int64, for which the file has the NPU's own type."""
    if not isinstance(step, Call) or step.operator not in _COPIES or not step.only_converts:
        return False
    source, target = step.reads[-1], step.writes[0]
    dtypes = {source.dtype, target.dtype}
    return source.size == target.size and (len(dtypes) == 1 or dtypes == {"int32", "int64"})


def _sources(steps: Sequence[Step]) -> dict[Storage, Storage]:
    """For each buffer that a copy writes, the one that its values first came from."""
    sources: dict[Storage, Storage] = {}
    for step in filter(_is_copy, steps):
        source = step.reads[-1].storage
        sources[step.writes[0].storage] = sources.get(source, source)
    return sources


def _placed(edge: Edge, on_npu: Tensor, offset: int) -> Edge:
    if on_npu.dtype not in TYPES:
        raise NoSuchForm(f"{edge.name} is {on_npu.dtype}")
    return replace(edge, dtype=on_npu.dtype, offset=offset)


def schedules_of(job: Job, name: str = "forward") -> list[Schedule]:
    """The method, and the constant ones that give its scales and zero points, as in a .pte."""
    method = Schedule(name)
    method.inputs = [Tensor(edge.dtype, edge.shape, name=edge.name) for edge in job.inputs]
    method.outputs = [Tensor(edge.dtype, edge.shape, name=edge.name) for edge in job.outputs]
    reads = list(zip(job.inputs, method.inputs, strict=True))
    writes = list(zip(job.outputs, method.outputs, strict=True))
    updates = []
    for state in job.state:
        edge = state.read
        kept = Tensor(edge.dtype, edge.shape, Storage(state.first_values, WORKING_ARENA), edge.name)
        method.state.append(kept)
        reads.append((edge, kept))
        if state.written:
            new = Tensor(edge.dtype, edge.shape)
            writes.append((state.written, new))
            updates.append(Portable("aten::copy_", [kept, new, False, kept], role=Role.CONVERSION))
    reads = [(edge, tensor) for edge, tensor in reads if edge.offset is not None]
    ports = [[_port(edge) for edge, _ in side] for side in (reads, writes)]
    blob = ethos_u.pack(job.commands, job.weights, job.scratch_bytes, *ports)
    delegate = Delegate("EthosUBackend", blob, _specs(job.commands))
    method.steps = [DelegateCall(delegate, [x for _, x in reads], [x for _, x in writes]), *updates]
    arenas.plan(method)
    schedules = [method]
    for side, edges in (("input", job.inputs), ("output", job.outputs), ("state", [x.read for x in job.state])):
        for index, edge in enumerate(edges):
            if edge.scale is not None:
                schedules.append(Schedule.constant(f"{side}{index}_scale", edge.scale))
                schedules.append(Schedule.constant(f"{side}{index}_zp", edge.zero_point or 0))
    return schedules


def _port(edge: Edge) -> ethos_u.Port:
    element_bytes = SCALAR_TYPES[edge.dtype][1]
    return 1, 1, 1, 1, 1, edge.nbytes // element_bytes, element_bytes, edge.offset or 0, _SCRATCH_REGION


def _specs(commands: bytes) -> dict[str, bytes]:
    """The driver's first action holds the configuration of the NPU that the commands are for."""
    if len(commands) < 12 or commands[:5] != b"COP1\x01":
        return {}
    (configuration,) = struct.unpack_from("<I", commands, 8)
    family, macs = _FAMILIES.get(configuration >> 28), 2 ** (configuration & 0xF)
    return {"target": f"ethos-{family}-{macs}".encode()} if family else {}
