"""The memory that a program takes: as a .pte, and as C."""

from collections.abc import Sequence

from armc.c.code import CACHE_LINE, Code
from armc.facts.report import Delegate, Memory, MemoryUse, MethodReport, System
from armc.schedule import SHARED_ARENA, Schedule, aligned

# Of code that every program in C has, and that a call to the NPU adds.
_FIXED_BYTES, _DRIVER_CALL_BYTES = 64, 256


def memory_of_pte(methods: Sequence[Schedule], delegates: list[Delegate], system: System | None, size: int) -> Memory:
    on_npu = [each for each in delegates if each.backend == "EthosUBackend"]
    constant, working = (None, None) if on_npu and not system else _memories(system)
    arena, state = _planned_bytes([method.in_pte or method for method in methods])
    uses = [MemoryUse("program", size, constant), MemoryUse("arena", arena, working)]
    if state:
        uses.append(MemoryUse("state", state, working))
    if on_npu:
        uses.append(MemoryUse("scratch", max(each.scratch_bytes or 0 for each in on_npu), working))
        if working != "sram":
            fast = [each.fast_scratch_bytes for each in on_npu]
            uses.append(MemoryUse("fast_scratch", None if None in fast else max(each or 0 for each in fast), "sram"))
    return memory_of(uses)


def _memories(system: System | None) -> tuple[str, str]:
    """Where the constants lie, and where the work is done."""
    return (system.weight_memory, system.scratch_memory) if system else ("flash", "sram")


def _planned_bytes(methods: Sequence[Schedule]) -> tuple[int, int]:
    """Of arenas and of state. Methods take turns in the same arenas, unless one keeps a state of its own there."""
    own_arena = own_state = arena = state = 0
    for method in methods:
        total = sum(method.arenas[1:])
        kept = min(sum(aligned(tensor.nbytes) for tensor in method.state), total)
        if any(tensor.storage.arena != SHARED_ARENA for tensor in method.state):
            own_arena, own_state = own_arena + total - kept, own_state + kept
        else:
            kept = sum(method.arenas[SHARED_ARENA:][:1]) if any(each.state for each in methods) else 0
            arena, state = max(arena, total - kept), max(state, kept)
    return own_arena + arena, own_state + state


def fast_scratch_of_c(methods: Sequence[MethodReport]) -> int | None:
    """None if the file does not say."""
    sizes = [use.bytes for method in methods for use in method.memory.uses if use.name == "fast_scratch"]
    if None in sizes:
        return None
    return aligned(max((size or 0 for size in sizes), default=0), CACHE_LINE)


def memory_of_c(c: Code, system: System | None, fast_scratch_bytes: int) -> Memory:
    layout, (constant, working) = c.layout, _memories(system)
    code = _FIXED_BYTES + c.estimated_bytes
    if layout.scratch_bytes:
        code += _DRIVER_CALL_BYTES
    uses = [
        MemoryUse("constants", sum(aligned(len(each)) for each in c.constants), constant),
        MemoryUse("code", code, constant),
        MemoryUse("scratch", layout.scratch_bytes, working),
        MemoryUse("arena", layout.working_bytes - layout.scratch_bytes, working),
        MemoryUse("state", layout.state_bytes, working),
        MemoryUse("fast_scratch", fast_scratch_bytes, "sram"),
    ]
    return memory_of([use for use in uses if use.bytes])


def memory_of(uses: list[MemoryUse]) -> Memory:
    def total(memory: str) -> int | None:
        inside = [use for use in uses if use.memory in (memory, None)]
        if any(use.bytes is None or use.memory is None for use in inside):
            return None
        return sum(use.bytes or 0 for use in inside)

    return Memory(uses, total("flash"), total("sram"), total("dram"))
