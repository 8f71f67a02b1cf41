"""Whether a program fits a board."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from armc.facts.board import BoardMemory, OnBoard, role_of
from armc.facts.report import Gate, Memory, Report
from armc.targets import find_core, find_target
from armc.targets.board import Board, Setup, set_up

Limits = Mapping[str, int | None]  # the user's, by kind of memory. They override the board's


def described(setup: Setup) -> OnBoard:
    """What the record keeps. How much of each memory is used depends on the form that ships, and is left open."""
    board = setup.board
    roles = {"weights": setup.weights, "tensors": setup.working, "fast_scratch": setup.cache}
    memories = []
    for memory in dict.fromkeys(roles.values()):
        holds = [role for role, holder in roles.items() if holder == memory]
        memories.append(BoardMemory(memory.name, memory.kind, int(1024 * memory.kib) or None, holds))
    sections = {
        "constants": setup.place.section,
        "arena": board.sections.dram_arena if setup.working.kind == "dram" else board.sections.arena,
        "fast_scratch": board.sections.fast_scratch,
    }
    return OnBoard(
        name=board.name,
        title=board.title or board.name,
        core=board.core,
        core_mhz=board.core_mhz or None,
        memories=memories,
        firmware_bytes=int(1024 * board.firmware_kib) or None,
        sections={use: section for use, section in sections.items() if section},
        guessed=board.guessed,
        notes=setup.place.notes,
        steps=board.steps,
    )


def filled(board: OnBoard, memory: Memory, limits: Limits, *, as_firmware: bool) -> OnBoard:
    """With the bytes that the program takes of each memory."""
    memories = [replace(each, bytes=limits.get(each.kind) or each.bytes) for each in board.memories]
    if as_firmware and board.firmware_bytes:
        memories.append(
            BoardMemory("firmware image", "flash", limits.get("flash") or board.firmware_bytes, ["weights"])
        )
    for each in memories:
        sizes = [use.bytes for use in memory.uses if role_of(use.name) in each.holds]
        each.used_bytes = None if None in sizes or not memory.uses else sum(size or 0 for size in sizes)
    return replace(board, memories=memories)


def fits(setup: Setup, memory: Memory, limits: Limits, *, as_firmware: bool) -> bool:
    return filled(described(setup), memory, limits, as_firmware=as_firmware).fits


def judged(report: Report, board: OnBoard, limits: Limits, *, as_firmware: bool) -> OnBoard:
    board = filled(board, report.memory_for(as_firmware), limits, as_firmware=as_firmware)
    if board.core_mhz:
        cycles = {each.name: each.cpu_cycles or each.cpu_instructions for each in report.methods}
        board.cpu_milliseconds = {name: count / (1000 * board.core_mhz) for name, count in cycles.items() if count}
    return board


def memory_gates(board: OnBoard, limits: Limits, what_sets_sram: str) -> list[Gate]:
    """One for each memory that is too small, or one that passes. A limit of the user's has its own flag's gate."""
    limited = [each for each in board.memories if each.bytes is not None and limits.get(each.kind) is None]
    failures = []
    for memory in limited:
        if memory.used_bytes is None:
            failures.append(
                Gate("--board", False, memory.bytes, None, f"this file does not say its use of {memory.name}")
            )
        elif not memory.fits:
            message = f"{memory.used_bytes:,} bytes of {memory.name}, over the {memory.bytes:,} that {board.name} has"
            if "tensors" in memory.holds:
                message += what_sets_sram
            failures.append(Gate("--board", False, memory.bytes, memory.used_bytes, message))
    if failures or not limited:
        return failures
    return [Gate("--board", True, None, None, f"it fits: {', '.join(each.name for each in limited)}")]


def move_to(report: Report, board: Board, *, as_firmware: bool) -> None:
    """For `report --board`: puts a finished program on a board, and fails it if it is for another chip."""
    if not report.board or report.board.name != board.name:  # or else its flags overrode the board on purpose
        report.gates += [Gate("--board", False, None, None, fault) for fault in _mismatches(report, board)]
    system = report.system
    if system:
        places = board.places(system.system_config, system.memory_mode)
        setups = [Setup.of(board, place, system.weight_memory, system.scratch_memory) for place in places]
        if system.system_config not in board.systems:
            report.notes.append(f"the time is that for {system.system_config}: give --board to compile for its own")
    else:
        has_npu = any(method.delegates for method in report.methods)
        first = set_up(board, find_target(board.target if has_npu else board.core or board.target))
        setups = [first, *(Setup.of(board, place, "flash", first.working.kind) for place in first.later_places)]
    fitting = (each for each in setups if fits(each, report.memory_for(as_firmware), {}, as_firmware=as_firmware))
    report.board = described(next(fitting, setups[0]))


def _mismatches(report: Report, board: Board) -> Iterator[str]:
    target = find_target(board.target)
    core = find_core(board.core) if board.core else target.core
    if any(method.delegates for method in report.methods) and report.target != target.name:
        yield f"the program is for {report.target or 'an unknown target'}, and {board.name} has {target.name}"
    if core and report.core_family not in (None, core.family):
        yield f"the program is for {report.core_family} cores, and the {core.name} of {board.name} is none"
