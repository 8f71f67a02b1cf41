"""What the C allows the memory planner: the CPU's tensors lie in the NPU's scratch, and results overwrite operands."""

from collections.abc import Mapping, Sequence

from armc.c.code import CACHE_LINE, Layout
from armc.c_writer import npu_jobs
from armc.codegen.routines import OVERREAD_BYTES
from armc.kernels import Call
from armc.kernels.generated import Generated
from armc.schedule import SHARED_ARENA, DelegateCall, Schedule, Storage, aligned
from armc.schedule.lifetimes import Lifetime, lifetimes
from armc.schedule.memory import Block, extent, place

# Each step has three moments: the NPU's inputs are copied in, it runs, and its outputs are copied out.
_COPY_IN, _RUN, _COPY_OUT = range(3)


def lay_out(schedules: Sequence[Schedule], homes: Mapping[Storage, Storage]) -> Layout:
    """The methods take turns in one arena. `homes` gives the state in which some buffers lie instead."""
    state_offsets, initial_values, state_bytes = _lay_out_state(schedules)
    state_offsets |= {buffer: state_offsets[state] for buffer, state in homes.items()}
    offsets: dict[Storage, int] = {}
    scratch = working = 0
    for schedule in schedules:
        lives = {storage: life for storage, life in lifetimes(schedule).items() if storage not in state_offsets}
        blocks = {storage: _block(schedule, life) for storage, life in lives.items()}
        fixed: dict[Block, int] = {}
        for at, step in enumerate(schedule.steps):
            if isinstance(step, DelegateCall):
                job = npu_jobs.job_of(step)
                scratch = max(scratch, aligned(job.scratch_bytes, CACHE_LINE))
                fixed |= _scratch_and_ports(step, job, at, blocks)
            elif isinstance(step, Call):
                _allow_overlaps(step, at, lives, blocks)
        _protect_fed_back_outputs(schedule, blocks)
        placed = place(list(blocks.values()), fixed)
        offsets |= {storage: placed[block] for storage, block in blocks.items()}
        working = max(working, extent(placed))
    if any(isinstance(step, Generated) for schedule in schedules for step in schedule.steps):
        working += OVERREAD_BYTES
        state_bytes += OVERREAD_BYTES if state_bytes else 0
    sizes = aligned(max(working, 1), CACHE_LINE), aligned(state_bytes, CACHE_LINE)
    return Layout(offsets, state_offsets, initial_values, scratch, *sizes)


def _lay_out_state(schedules: Sequence[Schedule]) -> tuple[dict[Storage, int], dict[int, bytes], int]:
    """Each state's offset, the initial values by offset, and the size of them all."""
    starts: dict[object, int] = {}
    offsets: dict[Storage, int] = {}
    initial_values: dict[int, bytes] = {}
    size = 0
    states = [tensor for schedule in schedules for tensor in schedule.state if tensor.storage.arena is not None]
    # Of the methods that share a state, only one holds its initial value.
    for tensor in sorted(states, key=lambda tensor: (tensor.storage.data is None, -tensor.nbytes)):
        storage = tensor.storage
        identity = storage.offset if storage.arena == SHARED_ARENA else storage
        if identity not in starts:
            starts[identity] = size
            initial_values[size] = bytes(storage.data or tensor.nbytes)
            size += aligned(tensor.nbytes)
        offsets[storage] = starts[identity]
    return offsets, initial_values, size


def _moment(step: int, phase: int) -> int:
    return 3 * step + phase


def _block(schedule: Schedule, life: Lifetime) -> Block:
    def is_npu_job(at: int) -> bool:
        return 0 <= at < len(schedule.steps) and isinstance(schedule.steps[at], DelegateCall)

    first = _moment(life.first, _COPY_OUT if is_npu_job(life.first) else _COPY_IN)
    last = _moment(life.last, _COPY_OUT)
    if is_npu_job(life.last) and life.first < life.last:
        last = _moment(life.last, _COPY_IN)
    return Block(life.size, first, last)


def _scratch_and_ports(
    step: DelegateCall, job: npu_jobs.Job, at: int, blocks: dict[Storage, Block]
) -> dict[Block, int]:
    running = _moment(at, _RUN)
    fixed = {Block(aligned(job.scratch_bytes, CACHE_LINE), running, running): 0}
    storages = [tensor.storage for tensor in step.tensors]
    for tensors, offsets, phase in ((step.inputs, job.inputs, _COPY_IN), (step.outputs, job.outputs, _COPY_OUT)):
        for tensor, offset in zip(tensors, offsets, strict=True):
            port = Block(aligned(tensor.nbytes), _moment(at, phase), _moment(at, phase))
            fixed[port] = offset
            block = blocks.get(tensor.storage)
            if block:
                block.first, block.last = min(block.first, port.first), max(block.last, port.last)
            if block and storages.count(tensor.storage) == 1:  # then one memmove serves, however they overlap
                block.wished_offsets.append(offset)
                block.leads[port] = port.leads[block] = 0
    return fixed


def _allow_overlaps(call: Call, at: int, lives: dict[Storage, Lifetime], blocks: dict[Storage, Block]) -> None:
    """Between a result that is new, and an operand that no later step reads."""
    operands = [tensor.storage for tensor in call.reads]
    leads: dict[tuple[Storage, Storage], list[int]] = {}
    for overlap in call.overlaps():
        leads.setdefault((overlap.lower.storage, overlap.upper.storage), []).append(overlap.lead)
    for (lower, upper), each_use in leads.items():
        operand, result = (lower, upper) if lower in operands else (upper, lower)
        if operand not in lives or result not in lives or len(each_use) < operands.count(operand):
            continue
        if lives[operand].last == at == lives[result].first:
            blocks[lower].leads[blocks[upper]] = aligned(max(each_use))


def _protect_fed_back_outputs(schedule: Schedule, blocks: dict[Storage, Block]) -> None:
    """The caller may copy an output to an input of its type, such as a GRU's hidden state, after filling the others."""
    if len(schedule.inputs) < 2:
        return
    kinds = {(tensor.dtype, tensor.shape) for tensor in schedule.inputs}
    inputs = [blocks[tensor.storage] for tensor in schedule.inputs if tensor.storage in blocks]
    for tensor in schedule.outputs:
        if (tensor.dtype, tensor.shape) in kinds and tensor.storage in blocks:
            output = blocks[tensor.storage]
            for block in inputs:
                if block is not output:
                    output.apart_from.append(block)
                    output.leads.pop(block, None)
                    block.leads.pop(output, None)
