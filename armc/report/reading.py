"""Makes the report from a program's schedules. The record, where there is one, adds what they do not show."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from armc.core.errors import ArmcError
from armc.kernels import Call
from armc.pte import ethos_u, reader
from armc.pte.flat import Damaged
from armc.report import record
from armc.report.model import SCHEMA_VERSION, Delegate, Facts, Memory, MemoryUse, MethodReport, Port, Report, System
from armc.report.paths import Paths
from armc.schedule import SHARED_ARENA, DelegateCall, Role, Schedule, Step, Tensor, aligned
from armc.schedule.lifetimes import bytes_in_use
from armc.targets import find_target
from armc.targets.vela import STOCK_CONFIG, Vela, configure


def report_of(data: bytes, name: str = "the program") -> Report:
    """Of a file."""
    data = reader.unbundled(data, name)
    methods = reader.read(data, name)
    try:
        return report_on(methods, len(data))
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as fault:
        raise ArmcError(f"{name} is damaged or truncated: a kernel is called with impossible arguments") from fault


def report_on(methods: Sequence[Schedule], size: int, known: record.Record | None = None) -> Report:
    """`size` is that of their .pte, and `known` stands in for a record that was stripped."""
    stored = record.stored_in(methods)
    known = record.decode(stored) if stored else copy.deepcopy(known)
    runnable = [method for method in methods if method is methods[0] or not method.is_constant]
    specs = {key: value.decode() for each in runnable[0].delegates[:1] for key, value in each.specs.items()}
    system = known.system if known else _system_from_flags(specs.get("compile_flags", ""))
    facts = {each.name: each for each in known.methods} if known else {}
    if known and not facts.keys() <= {method.name for method in runnable}:
        raise Damaged("its record describes a method that it does not have")
    constants = {method.name: method.outputs[0] for method in methods if method.is_constant and method.outputs}
    family = known.core_family if known else None
    reports = [
        _method(
            method,
            facts.get(method.name) or _bare_facts(method, constants, has_others=len(runnable) > 1),
            system,
            family,
            size,
        )
        for method in runnable
    ]
    return Report(
        SCHEMA_VERSION,
        known.target if known else specs.get("target") or specs.get("tosa_spec"),
        known.precision if known else None,
        family,
        system,
        known.versions if known else {},
        size,
        len(stored) if stored else None,
        _memory(runnable, [each for method in reports for each in method.delegates], system, size),
        reports,
        known.warnings if known else [],
        known.traded if known else None,
    )


def system_of(vela: Vela) -> System:
    return System(**{field.name: getattr(vela, field.name) for field in fields(System)})


def _system_from_flags(text: str) -> System | None:
    """Only Arm's own ini file is opened: a name in a file is no reason to read any other."""
    flags = dict(flag.removeprefix("--").partition("=")[::2] for flag in text.split())
    try:
        target = find_target(flags["accelerator-config"])
        if flags["config"] != STOCK_CONFIG or not target.npu:
            return None
        cache = int(flags["arena-cache-size"]) if "arena-cache-size" in flags else None
        names = flags["system-config"], flags["memory-mode"]
        return system_of(configure(target, None, *names, flags.get("optimise", "Performance"), cache))
    except (KeyError, ValueError, ArmcError):
        return None


def _bare_facts(method: Schedule, constants: dict[str, object], *, has_others: bool) -> Facts:
    prefix = f"{method.name}_" if has_others else ""

    def ports(kind: str, values: Sequence[object]) -> list[Port]:
        found = []
        for index, tensor in enumerate(values):
            if isinstance(tensor, Tensor):
                scale, zero = (constants.get(f"{prefix}{kind}{index}_{what}") for what in ("scale", "zp"))
                layout = "channels-last" if tensor.dim_order == (0, 2, 3, 1) else None
                port = Port(tensor.name or f"{kind}_{index}", tensor.dtype, list(tensor.shape), layout)
                quantized = isinstance(scale, float) and abs(scale) < 1e100 and isinstance(zero, int)
                found.append(replace(port, scale=scale, zero_point=zero) if quantized else port)  # type: ignore[arg-type]
        return found

    delegates = [Delegate(each.backend, len(each.blob)) for each in method.delegates]
    edges = {kind: ports(kind.removesuffix("s"), getattr(method, kind)) for kind in ("inputs", "outputs", "state")}
    return Facts(method.name, delegates, **edges)  # type: ignore[arg-type]


def _method(method: Schedule, facts: Facts, system: System | None, family: str | None, size: int) -> MethodReport:
    _check_record(method, facts)
    calls = [step for step in method.steps if isinstance(step, Call)]
    for described, delegate in zip(facts.delegates, method.delegates, strict=True):
        if delegate.backend == "EthosUBackend":
            described.scratch_bytes = ethos_u.scratch_size(delegate.blob)
    paths = Paths(method, facts.branches)

    def by_step(figures: Iterable[int | None]) -> list[int]:
        """From one figure for each delegate."""
        supply = iter(figures)
        return [(next(supply) or 0) if isinstance(step, DelegateCall) else 0 for step in method.steps]

    cycles = by_step(each.npu_cycles for each in facts.delegates)
    corrected = by_step((each.npu_cycles or 0) + (each.decoder_wait_cycles or 0) for each in facts.delegates)
    has_cycles = system and all(each.npu_cycles is not None for each in facts.delegates)
    has_limits = system and all(each.floor_cycles is not None for each in facts.delegates)
    npu_cycles = paths.most(cycles) if has_cycles else None
    estimates: dict[Step, int | None] = {call: call.instructions(family) for call in calls if family}
    counts = [estimates.get(step) or 0 for step in method.steps]
    if family:
        _add_layer_figures(method, facts, counts)
    for branch, span in zip(facts.branches, paths.spans, strict=False):
        branch.npu_cycles = paths.most(cycles, span) if has_cycles else None
        branch.cpu_instructions = paths.most(counts, span) if family else None
    # The record lists the operators of the steps that fall back, and it does so for files that hold no roles too.
    whole = method.is_fully_delegated if facts.undelegated_operators is None else not facts.undelegated_operators
    return MethodReport(
        **vars(facts),
        fully_delegated=whole,
        cpu_operators=_count(call for call in calls if call.role != Role.CONVERSION),
        edge_operators=_count(call for call in calls if call.role == Role.CONVERSION),
        kernels=sorted({call.kernel for call in calls}),
        memory=_memory([method], facts.delegates, system, size),
        arena_bytes=method.arenas[1:],
        cpu_copy_bytes=paths.most(list(map(_copied_bytes, method.steps))),
        npu_cycles=npu_cycles,
        least_npu_cycles=paths.least(cycles) if has_cycles else None,
        corrected_npu_cycles=paths.most(corrected) if has_limits else None,
        floor_cycles=paths.most(by_step(x.floor_cycles for x in facts.delegates)) if has_limits else None,
        npu_milliseconds=1000 * npu_cycles / system.clock_hz
        if system and system.clock_hz > 0 and npu_cycles is not None
        else None,
        cpu_instructions=paths.most(counts) if family else None,
        unestimated_kernels=_count(call for call in calls if family and estimates[call] is None),
    )


def _add_layer_figures(method: Schedule, facts: Facts, instructions: Sequence[int]) -> None:
    """Beside an NPU, a layer's memory is Vela's scratch, which the record holds."""
    in_use = [] if method.delegates else bytes_in_use(method)
    for layer in facts.layers:
        layer.cpu_instructions = sum(instructions[at] for at in layer.steps) or None
        if layer.steps and in_use:
            layer.sram_bytes = max(in_use[at] for at in layer.steps)


def _copied_bytes(step: Step) -> int:
    if isinstance(step, DelegateCall):
        return sum(tensor.nbytes for tensor in step.tensors)
    if isinstance(step, Call) and step.only_converts:
        return sum(tensor.nbytes for tensor in step.writes)
    return 0


def _check_record(method: Schedule, facts: Facts) -> None:
    if len(facts.delegates) != len(method.delegates):
        raise Damaged("its record describes other delegates than it has")
    for described, delegate in zip(facts.delegates, method.delegates, strict=True):
        if described.sha256 and described.sha256 != hashlib.sha256(delegate.blob).hexdigest():
            raise Damaged("a delegate's bytes differ from those that were compiled")
    if facts.weights_sha256 and facts.weights_sha256 != record.hash_of_weights(method):
        raise Damaged("its weights differ from those that were compiled")
    if any(not 0 <= at < len(facts.layers) for layer in facts.layers for at in layer.reads):
        raise Damaged("its record names a layer that it does not have")
    if any(not 0 <= at < len(method.steps) for layer in facts.layers for at in layer.steps):
        raise Damaged("its record names a step that it does not have")


def _count(calls: Iterable[Call]) -> dict[str, int]:
    return dict(Counter(call.operator for call in calls).most_common())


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


def _memory(methods: Sequence[Schedule], delegates: list[Delegate], system: System | None, size: int) -> Memory:
    on_npu = [each for each in delegates if each.backend == "EthosUBackend"]
    constant, working = (
        (system.weight_memory, system.scratch_memory) if system else (None, None) if on_npu else ("flash", "sram")
    )
    arena, state = _planned_bytes(methods)
    uses = [MemoryUse("program", size, constant), MemoryUse("arena", arena, working)]
    if state:
        uses.append(MemoryUse("state", state, working))
    if on_npu:
        uses.append(MemoryUse("scratch", max(each.scratch_bytes or 0 for each in on_npu), working))
        if working != "sram":
            fast = [each.fast_scratch_bytes for each in on_npu]
            uses.append(MemoryUse("fast_scratch", None if None in fast else max(each or 0 for each in fast), "sram"))
    return memory_of(uses)


def memory_of(uses: list[MemoryUse]) -> Memory:
    def total(memory: str) -> int | None:
        inside = [use for use in uses if use.memory in (memory, None)]
        return (
            None
            if any(use.bytes is None or use.memory is None for use in inside)
            else sum(use.bytes or 0 for use in inside)
        )

    return Memory(uses, total("flash"), total("sram"), total("dram"))
