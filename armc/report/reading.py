"""Makes the report from a .pte's bytes alone. The record, where there is one, adds what they do not show."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from armc.core.errors import ArmcError
from armc.pte import ethos_u, reader
from armc.pte.flat import Damaged
from armc.pte.program import SHARED_ARENA, Instruction, Method, Tensor, aligned
from armc.report import record
from armc.report.instructions import instructions_of
from armc.report.model import SCHEMA_VERSION, Delegate, Facts, Memory, MemoryUse, MethodReport, Port, Report, System
from armc.report.paths import Paths
from armc.targets import find_target
from armc.targets.vela import STOCK_CONFIG, Vela, configure

_EDGE_KERNELS = ("quantize_per_tensor", "et_view", "copy_", "_to_dim_order_copy", "_clone_dim_order")
_MOVERS = ("_copy", "::cat", "::flip", "::index_select", "::gather", "::index_put", "::clone")


def report_of(data: bytes, name: str = "the program", known: record.Record | None = None) -> Report:
    """`known` stands in for a record that was stripped."""
    data = reader.unbundled(data, name)
    methods = reader.read(data, name)
    try:
        return _report(methods, len(data), known)
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault


def _report(methods: list[Method], size: int, known: record.Record | None) -> Report:
    stored = record.stored_in(methods)
    known = record.decode(stored) if stored else known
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
            facts.get(method.name) or _bare_facts(method, constants, f"{method.name}_" * (len(runnable) > 1)),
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


def _bare_facts(method: Method, constants: dict[str, object], prefix: str) -> Facts:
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


def is_edge_kernel(instruction: Instruction) -> bool:
    """Quantizing, casting and copying are part of any call; a change of layout is work."""
    layouts = {(tensor.shape, tensor.dim_order) for tensor in instruction.tensors}
    moves = len(layouts) > len({shape for shape, _ in layouts})
    return not moves and (instruction.kernel or "").partition(".")[0].endswith(_EDGE_KERNELS)


def _is_cmsis(instruction: Instruction) -> bool:
    name = (instruction.kernel or "").partition(".")[0]
    return name.startswith("cortex_m::") or (
        name.endswith(_MOVERS) and [x.dtype for x in instruction.tensors[-1:]] == ["int8"]
    )


def _method(method: Method, facts: Facts, system: System | None, family: str | None, size: int) -> MethodReport:
    _check_record(method, facts)
    calls = [each for each in method.instructions if each.kernel]
    work, edges = ([each for each in calls if is_edge_kernel(each) == wanted] for wanted in (False, True))
    for described, delegate in zip(facts.delegates, method.delegates, strict=True):
        if delegate.backend == "EthosUBackend":
            described.scratch_bytes = ethos_u.scratch_size(delegate.blob)
    paths = Paths(method, facts.branches)

    def by_instruction(figures: Iterable[int | None]) -> list[int]:
        supply = iter(figures)
        return [next(supply) or 0 if each.delegate else 0 for each in method.instructions]

    cycles = by_instruction(each.npu_cycles for each in facts.delegates)
    corrected = by_instruction((each.npu_cycles or 0) + (each.decoder_wait_cycles or 0) for each in facts.delegates)
    has_cycles = system and all(each.npu_cycles is not None for each in facts.delegates)
    has_limits = system and all(each.floor_cycles is not None for each in facts.delegates)
    npu_cycles = paths.most(cycles) if has_cycles else None
    estimates = [instructions_of(each, family) if family and each.kernel else 0 for each in method.instructions]
    counts = [count or 0 for count in estimates]
    for branch, span in zip(facts.branches, paths.spans, strict=False):
        branch.npu_cycles = paths.most(cycles, span) if has_cycles else None
        branch.cpu_instructions = paths.most(counts, span) if family else None
    if facts.undelegated_operators is not None:
        whole = not facts.undelegated_operators
    else:
        whole = not work if method.delegates else bool(work) and all(map(_is_cmsis, work))
    return MethodReport(
        **vars(facts),
        fully_delegated=whole,
        cpu_operators=_count(work),
        edge_operators=_count(edges),
        kernels=sorted({each.kernel for each in calls if each.kernel}),
        memory=_memory([method], facts.delegates, system, size),
        arena_bytes=method.arenas[1:],
        cpu_copy_bytes=paths.most(list(map(_copied_bytes, method.instructions))),
        npu_cycles=npu_cycles,
        least_npu_cycles=paths.least(cycles) if has_cycles else None,
        corrected_npu_cycles=paths.most(corrected) if has_limits else None,
        floor_cycles=paths.most(by_instruction(x.floor_cycles for x in facts.delegates)) if has_limits else None,
        npu_milliseconds=1000 * npu_cycles / system.clock_hz
        if system and system.clock_hz > 0 and npu_cycles is not None
        else None,
        cpu_instructions=paths.most(counts) if family else None,
        unestimated_kernels=_count(
            [call for call, count in zip(method.instructions, estimates, strict=True) if count is None]
        ),
    )


def _copied_bytes(call: Instruction) -> int:
    return sum(x.nbytes for x in (call.tensors if call.delegate else call.tensors[-1:] * is_edge_kernel(call)))


def _check_record(method: Method, facts: Facts) -> None:
    if len(facts.delegates) != len(method.delegates):
        raise Damaged("its record describes other delegates than it has")
    for described, delegate in zip(facts.delegates, method.delegates, strict=True):
        if described.sha256 and described.sha256 != hashlib.sha256(delegate.blob).hexdigest():
            raise Damaged("a delegate's bytes differ from those that were compiled")
    if facts.weights_sha256 and facts.weights_sha256 != record.hash_of_weights(method):
        raise Damaged("its weights differ from those that were compiled")
    if any(not 0 <= at < len(facts.layers) for layer in facts.layers for at in layer.reads):
        raise Damaged("its record names a layer that it does not have")


def _count(instructions: Sequence[Instruction]) -> dict[str, int]:
    return dict(Counter((each.kernel or "").partition(".")[0] for each in instructions).most_common())


def _planned_bytes(methods: Sequence[Method]) -> tuple[int, int]:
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


def _memory(methods: Sequence[Method], delegates: list[Delegate], system: System | None, size: int) -> Memory:
    on_npu = [each for each in delegates if each.backend == "EthosUBackend"]
    constant, working = (
        (system.weight_memory, system.scratch_memory) if system else (None, None) if on_npu else ("flash", "sram")
    )
    arena, state = _planned_bytes(methods)
    uses = [MemoryUse("program", size, constant), MemoryUse("arena", arena, working)]
    uses += [MemoryUse("state", state, working)] * bool(state)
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
