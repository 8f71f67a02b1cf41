"""Lays the NPU's scratch and the CPU's tensors over each other in one arena, with the state behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from armc.firmware.lives import AFTER, BEFORE, DURING, THROUGHOUT, Buffer, Step, buffers_of, covers, ticks
from armc.pte.program import SHARED_ARENA, Method, Tensor, aligned

CACHE_LINE = 32
_WORTH_REARRANGING = 500  # tensors: it takes time by their square, and gains only at the conversions


@dataclass
class Layout:
    offsets: dict[Tensor, int]  # of all but the constants. The scratch is at 0
    state: dict[int, bytes]  # the initial values, by offset
    scratch_bytes: int
    working_bytes: int  # with the scratch
    size: int


def lay_out(methods: Sequence[Method], steps: Sequence[Sequence[Step]]) -> Layout:
    offsets: dict[Tensor, int] = {}
    homes = _state_homes(methods)
    for method, its_steps in zip(methods, steps, strict=True):
        passing = [x for x in method.tensors if x not in homes and x.storage.data is None]
        offsets |= _placed(method, its_steps, passing)
    scratch = aligned(max(step.scratch for each in steps for step in each), CACHE_LINE)
    size = working = aligned(max(scratch, _extent(offsets)), CACHE_LINE)
    starts, state = {}, {}
    for home in dict.fromkeys(homes.values()):
        starts[home], state[size] = size, bytes(home.storage.data or home.nbytes)
        size += aligned(home.nbytes)
    offsets |= {x: starts[home] + x.storage.offset - home.storage.offset for x, home in homes.items()}
    return Layout(offsets, state, scratch, working, aligned(max(size, 1), CACHE_LINE))


def _state_homes(methods: Sequence[Method]) -> dict[Tensor, Tensor]:
    """For each tensor that is state or a view of it, the one that stands for that state."""
    homes: dict[Tensor, Tensor] = {}
    states = [(method, x) for method in methods for x in method.state if x.storage.arena is not None]
    states.sort(key=lambda each: (each[1].storage.data is None, -each[1].nbytes))
    for method in methods:
        visible = [x for owner, x in states if owner is method or x.storage.arena == SHARED_ARENA]
        for tensor in method.tensors:
            if home := next((each for each in visible if covers(each, tensor)), None):
                homes[tensor] = home
    return homes


def _placed(method: Method, steps: Sequence[Step], tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """With no scratch to share, the compiler's own plan serves too, if it is complete and in one piece."""
    arenas = {x.storage.arena for x in tensors}
    if method.delegates or len(arenas) > 1 or None in arenas:
        return _rearranged(steps, tensors)
    lowest = min((x.storage.offset for x in tensors if x.nbytes), default=0)
    plans = [{x: max(x.storage.offset - lowest, 0) for x in tensors}]
    plans += [_rearranged(steps, tensors)] if len(tensors) <= _WORTH_REARRANGING else []
    return min(plans, key=_extent)


def _extent(offsets: dict[Tensor, int]) -> int:
    return max((at + x.nbytes for x, at in offsets.items()), default=0)


@dataclass(eq=False)
class _Block:
    size: int
    life: int
    ports: list["_Block"] = field(default_factory=list)  # lying at one of these saves a copy
    may_lead: list["_Block"] = field(default_factory=list)  # it may overlap these, if it starts no later


def _rearranged(steps: Sequence[Step], tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    buffers = buffers_of(steps, tensors)
    blocks = {buffer: _Block(buffer.size, buffer.life) for buffer in dict.fromkeys(buffers.values())}
    whole = {x: blocks[buffer] for x, buffer in buffers.items() if _fills(x, buffer)}
    fixed: dict[_Block, int] = {}
    for at, step in enumerate(steps):
        if step.is_conversion and all(x in whole for x in (*step.reads, *step.writes)):
            narrow, wide = (whole[x] for x in sorted([*step.reads, *step.writes], key=lambda x: x.nbytes))
            is_read_later = whole[step.reads[0]].life & ticks(at + 1, BEFORE)
            if narrow.life & wide.life == ticks(at, THROUGHOUT) and not is_read_later:
                narrow.may_lead.append(wide)
        if step.ports:
            fixed[_Block(aligned(step.scratch, CACHE_LINE), ticks(at, DURING))] = 0
            sides = [(x, BEFORE) for x in step.reads] + [(x, AFTER) for x in step.writes]
            owners = [buffers.get(x) for x, _ in sides]
            for (tensor, phase), offset in zip(sides, step.ports, strict=True):
                fixed[port := _Block(tensor.nbytes, ticks(at, phase))] = offset
                if tensor in whole and owners.count(buffers[tensor]) == 1:  # then one memmove serves, in either way
                    whole[tensor].ports.append(port)
                    whole[tensor].may_lead.append(port)
                    port.may_lead.append(whole[tensor])
    # A float input may find no room beside a port in the middle of the scratch, so it gets first choice too.
    by_size = sorted(blocks.values(), key=lambda block: -block.size)
    plans = [_first_fit(order, fixed) for order in (sorted(by_size, key=lambda block: not block.ports), by_size)]
    best = min(plans, key=lambda plan: max((at + block.size for block, at in plan.items()), default=0))
    starts = {buffer: best[block] - buffer.start for buffer, block in blocks.items()}
    return {x: starts[buffer] + x.storage.offset for x, buffer in buffers.items()}


def _fills(tensor: Tensor, buffer: Buffer) -> bool:
    return all(covers(tensor, other) for other in buffer.tensors)


def _first_fit(blocks: Sequence[_Block], fixed: dict[_Block, int]) -> dict[_Block, int]:
    placed = dict(fixed)
    for block in blocks:
        rivals = {other: at for other, at in placed.items() if other.life & block.life}
        edges = {0, *rivals.values(), *(aligned(at + other.size) for other, at in rivals.items())}
        choices = [*(placed[port] for port in block.ports), *sorted(edges)]
        placed[block] = next(at for at in choices if all(_agree(block, at, *rival) for rival in rivals.items()))
    return placed


def _agree(a: _Block, a_at: int, b: _Block, b_at: int) -> bool:
    if a_at + a.size <= b_at or b_at + b.size <= a_at:
        return True
    return (a_at <= b_at and b in a.may_lead) or (b_at <= a_at and a in b.may_lead)
