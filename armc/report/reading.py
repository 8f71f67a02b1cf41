"""Makes the report from a program's schedules. The record, where there is one, adds what they do not show."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from armc.c_writer.statements import print_c
from armc.core.errors import ArmcError
from armc.facts import record
from armc.facts.report import SCHEMA_VERSION, Delegate, Facts, MethodReport, Port, Report, System
from armc.kernels import Call, calls_by_operator
from armc.pte import ethos_u, reader
from armc.pte.flat import Damaged
from armc.report import tflite_file
from armc.report.cpu_costs import add_c_costs, add_pte_costs
from armc.report.memory import fast_scratch_of_c, memory_of_c, memory_of_pte
from armc.report.paths import Paths
from armc.schedule import DelegateCall, Role, Schedule, Step, Tensor
from armc.targets import find_target
from armc.targets.vela import STOCK_CONFIG, Vela, configure
from armc.tflite.job import is_tflite


def schedules_in(data: bytes, name: str = "the program") -> list[Schedule]:
    """Of a .pte, a bundle or a _vela.tflite."""
    if is_tflite(data):
        return tflite_file.schedules_in(data, name)
    return reader.read(reader.unbundled(data, name), name)


def report_of(data: bytes, name: str = "the program") -> Report:
    """Of a file."""
    data = reader.unbundled(data, name)
    methods = schedules_in(data, name)
    try:
        report = report_on(methods, len(data))
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as fault:
        raise ArmcError(f"{name} is damaged or truncated: a kernel is called with impossible arguments") from fault
    if is_tflite(data):
        tflite_file.adapt(report, data, name)
    return report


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
            size,
        )
        for method in runnable
    ]
    report = Report(
        SCHEMA_VERSION,
        known.target if known else specs.get("target") or specs.get("tosa_spec"),
        known.precision if known else None,
        family,
        system,
        known.versions if known else {},
        size,
        len(stored) if stored else None,
        memory_of_pte(runnable, [each for method in reports for each in method.delegates], system, size),
        reports,
        known.warnings if known else [],
        known.traded if known else None,
        board=known.board if known else None,
    )
    if family:
        for method_report, method in zip(reports, runnable, strict=True):
            add_pte_costs(method_report, method, family)
    _add_c_form(report, runnable)
    if any(method.in_pte for method in runnable):
        report.notes.append(
            "accuracy and speed are those of the C of --firmware: "
            "ExecuTorch lacks some of its integer kernels, so the .pte runs those layers in float"
        )
    return report


def _add_c_form(report: Report, methods: Sequence[Schedule]) -> None:
    """If the program has one."""
    fast_scratch_bytes = fast_scratch_of_c(report.methods)
    if fast_scratch_bytes is None:
        return
    try:
        printed = print_c(methods, report.core_family, "model")
    except ArmcError:
        return
    report.firmware = memory_of_c(printed.code, report.system, fast_scratch_bytes)
    if report.core_family:
        for method_report, body in zip(report.methods, printed.bodies, strict=True):
            add_c_costs(method_report, body, printed.code.layout)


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


def _method(method: Schedule, facts: Facts, system: System | None, size: int) -> MethodReport:
    _check_record(method, facts)
    in_pte = method.in_pte or method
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
    has_cycles = system is not None and all(each.npu_cycles is not None for each in facts.delegates)
    has_limits = system is not None and all(each.floor_cycles is not None for each in facts.delegates)
    npu_cycles = paths.most(cycles) if has_cycles else None
    milliseconds = None
    if system and system.clock_hz > 0 and npu_cycles is not None:
        milliseconds = 1000 * npu_cycles / system.clock_hz
    for branch, span in zip(facts.branches, paths.spans, strict=False):
        branch.npu_cycles = paths.most(cycles, span) if has_cycles else None
    # The record lists the operators of the steps that fall back, and it does so for files that hold no roles too.
    whole = method.is_fully_delegated if facts.undelegated_operators is None else not facts.undelegated_operators
    return MethodReport(
        **vars(facts),
        fully_delegated=whole,
        cpu_operators=calls_by_operator(call for call in calls if call.role != Role.CONVERSION),
        edge_operators=calls_by_operator(call for call in calls if call.role == Role.CONVERSION),
        kernels=sorted({step.kernel for step in in_pte.steps if isinstance(step, Call)}),
        memory=memory_of_pte([method], facts.delegates, system, size),
        arena_bytes=in_pte.arenas[1:],
        cpu_copy_bytes=paths.most(list(map(_copied_bytes, method.steps))),
        npu_cycles=npu_cycles,
        least_npu_cycles=paths.least(cycles) if has_cycles else None,
        corrected_npu_cycles=paths.most(corrected) if has_limits else None,
        floor_cycles=paths.most(by_step(x.floor_cycles for x in facts.delegates)) if has_limits else None,
        npu_milliseconds=milliseconds,
        cpu_instructions=None,
        unestimated_kernels={},
    )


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
