"""How figures and names are written, in every view."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from armc.report.instructions import FITTED_CORES
from armc.report.model import (
    POOR_DB,
    Accuracy,
    Advice,
    Layer,
    LayerError,
    Memory,
    MethodReport,
    OutputAccuracy,
    Port,
    Report,
    TaskScore,
)

MEMORIES = {"flash": "flash", "sram": "SRAM", "dram": "DRAM"}


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\u00a0" else repr(each)[1:-1] for each in text)


def size(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, name in ((2**20, "MiB"), (2**10, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.{2 if name == 'MiB' else 1}f} {name}"
    return f"{count} B"


def totals(memory: Memory) -> str:
    known = {name: getattr(memory, f"{kind}_bytes") for kind, name in MEMORIES.items()}
    return ", ".join(f"{name} {size(total)}" for name, total in known.items() if total != 0)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}\u00a0x{count}" if count > 1 else name for name, count in counts.items())


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def encoding(port: Port) -> str:
    parts = [port.layout] if port.layout else []
    if port.scale is not None:
        parts.append(f"scale {port.scale:.7g}, zero point {port.zero_point}")
    parts += [
        f"{name} " + ":".join(f"{x:g}" for x in values)
        for name, values in (("mean", port.mean), ("std", port.std))
        if values
    ]
    return ", ".join(parts)


def decibels(snr: float | None) -> str:
    return "" if snr is None else "exact" if snr >= 200 else f"{snr:.1f} dB"


def samples(accuracy: Accuracy) -> str:
    return f"{accuracy.samples:,} of {plural(accuracy.available_samples, f'{accuracy.source} sample')}"


def scores(task: TaskScore) -> tuple[str, str]:
    """The program's and the float model's."""
    form = ".2%" if task.metric == "top-1" else ".4g"
    return f"{task.metric} {task.program:{form}}", f"the float model has {task.float_model:{form}}"


def agreement(output: OutputAccuracy) -> str:
    if output.rows_in_common is not None:
        return f"{output.rows_in_common:.1%} of its rows in common"
    return "" if output.top1_agreement is None else f"top-1 agreement {output.top1_agreement:.1%}"


def parts(output: OutputAccuracy) -> str:
    figures = (
        ("about its mean", output.centred_snr_db),
        ("worst sample", output.worst_sample_snr_db),
        ("worst channel", output.worst_channel_snr_db),
    )
    return ", ".join(f"{name} {decibels(snr)}".replace(" ", "\u00a0") for name, snr in figures if snr is not None)


def outcome(advice: Advice, method: MethodReport) -> str:
    """Its gain and its cost, beside the program as it is."""
    gain = decibels(advice.snr_db).replace("exact", "an exact result")
    if advice.task_score is not None and method.accuracy and (task := method.accuracy.task):
        gain += f" and {scores(replace(task, program=advice.task_score))[0]}"
    gain += ", which is still poor" * (advice.helps and advice.snr_db < POOR_DB)
    figures = (
        ("NPU cycles", method.npu_cycles, advice.npu_cycles),
        ("instructions", None if method.delegates else method.cpu_instructions, advice.cpu_instructions),
        ("SRAM", method.memory.sram_bytes, advice.sram_bytes),
    )
    costs = [f"{new / old - 1:+z.0%} {name}" for name, old, new in figures if old and new is not None]
    if (more := advice.undelegated_operators - len(method.undelegated_operators or [])) > 0:
        costs.append(f"{plural(more, 'more operator')} in float on the CPU")
    return f"{gain}, for {', '.join(costs)}" if costs else gain


def outlier(layer: LayerError) -> str:
    return f"one of its weights is {layer.outlier_ratio:,.0f} times the others" if layer.outlier_ratio else ""


def how_it_ran(method: MethodReport) -> str:
    if stream_check(method):
        return "by executing the NPU's commands"
    return "with delegates on the TOSA reference model" if method.delegates else "with the kernels' Python references"


def stream_check(method: MethodReport) -> str:
    counts = [each.checked_inputs for each in method.delegates if each.checked_inputs]
    subject = "Vela's command stream equals its" if len(counts) == 1 else "Each of Vela's command streams equals its"
    return f"{subject} TOSA graph, bit for bit, on {plural(min(counts), 'input')}." if counts else ""


def instructions(method: MethodReport) -> str:
    return f"{'over' if method.unestimated_kernels else 'about'} {method.cpu_instructions:,} instructions"


def basis_of_instructions(report: Report, method: MethodReport) -> str:
    core = FITTED_CORES.get(report.core_family or "", "M")
    left_out = f" It leaves out {counted(method.unestimated_kernels)}." * bool(method.unestimated_kernels)
    return f"An estimate from QEMU's counts on a Cortex-{core}. Instructions are not cycles.{left_out}"


def layer_costs(method: MethodReport) -> tuple[str, list[tuple[Layer, int]]]:
    """What the layers' time is counted in, and those that have a count."""
    costs = [(layer, layer.npu_cycles if method.delegates else layer.cpu_instructions) for layer in method.layers]
    return "cycles" if method.delegates else "instructions", [(layer, cost) for layer, cost in costs if cost]


def cycles_by_use(methods: Sequence[MethodReport]) -> Counter[str]:
    return sum((Counter(each.cycles_by_use) for method in methods for each in method.delegates), Counter[str]())


def limits(method: MethodReport) -> Iterator[str]:
    """What holds the NPU back, and what would help."""
    cycles, corrected = method.npu_cycles, method.corrected_npu_cycles
    if not cycles or not corrected:
        return
    if corrected > cycles:
        yield f"With the waits for the weight decoder, which Vela leaves out: {corrected:,} cycles."
    uses = cycles_by_use([method])
    shares = (f"{use} {count / uses.total():.0%}" for use, count in uses.most_common() if 100 * count > uses.total())
    floor = f" The floor set by its MACs is {method.floor_cycles:,}." * bool(method.floor_cycles)
    yield f"Spent on {', '.join(shares)}.{floor}"
    if better := method.best_setting:
        effect = f"{better.npu_cycles:,} cycles ({better.npu_cycles / corrected - 1:+.0%})"
        yield f"With {better.flags}: {effect}, SRAM {size(better.sram_bytes)}."


def bound(layers: Sequence[Layer]) -> str:
    """Of one layer, or of the calls of one."""
    costliest, floor = max(layers, key=lambda x: x.npu_cycles or 0), sum(x.floor_cycles or 0 for x in layers)
    return (costliest.bound or "") + f", floor\u00a0{floor:,}" * bool(floor)


def branches(method: MethodReport) -> list[tuple[str, str, str]]:
    """Each one's kind, place and cost."""
    rows = []
    for each in method.branches:
        count, what = (each.npu_cycles, "cycles") if method.delegates else (each.cpu_instructions, "instructions")
        cost = "unknown" if count is None else f"{count:,} {what}"
        if each.name == "loop":
            cost += f" a trip; at most {plural(each.most_trips or 0, 'trip')} in calibration"
        rows.append((each.name if each.name == "loop" else f"if {each.name}", each.source or each.module, cost))
    return rows


def paths(method: MethodReport) -> str:
    least = "" if method.least_npu_cycles is None else f" The shortest takes {method.least_npu_cycles:,} cycles."
    return f"The figures are those of the longest path.{least * bool(method.delegates)}"


def repeated_weights(report: Report) -> Iterator[str]:
    for method in (method for method in report.methods if method.repeated_weights):
        names = list(method.repeated_weights)
        listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        count = plural(sum(method.repeated_weights.values()), "weight")
        yield f"Each delegate holds its own weights, so {method.name} stores {count} again: {listed}."


def working_memory(method: MethodReport) -> str:
    """What a layer's `sram_bytes` are part of."""
    return "scratch" if method.delegates else "arena"


def unit(report: Report) -> str:
    """Where every operator should run."""
    backends = {each.backend for method in report.methods for each in method.delegates}
    if "EthosUBackend" in backends or (report.target or "").startswith("ethos"):
        return "the NPU"
    has_kernels = any(name.startswith("cortex_m::") for each in report.methods for name in each.cpu_operators)
    return "CMSIS-NN kernels" if not backends and (report.core_family or has_kernels) else "the delegate"
