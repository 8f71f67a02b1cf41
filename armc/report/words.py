"""How figures and names are written, in every view."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from armc.core.words import plural
from armc.facts.accuracy import POOR_DB, Accuracy, OutputAccuracy, TaskScore
from armc.facts.report import (
    EXACT_DB,
    Advice,
    Layer,
    LayerError,
    Memory,
    MethodReport,
    Port,
    Report,
)
from armc.kernels.loops import FITTED_CORES

MEMORIES = {"flash": "flash", "sram": "SRAM", "dram": "DRAM"}
NPU, INTEGER_KERNELS, DELEGATE = "the NPU", "integer kernels", "the delegate"
UNBREAKABLE_SPACE = "\u00a0"


def size(count: int | None) -> str:
    if count is None:
        return "unknown"
    if abs(count) >= 2**20:
        return f"{count / 2**20:.2f} MiB"
    if abs(count) >= 2**10:
        return f"{count / 2**10:.1f} KiB"
    return f"{count} B"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def totals(memory: Memory) -> str:
    used = (kind for kind in MEMORIES if memory.bytes_in(kind) != 0)
    return ", ".join(f"{MEMORIES[kind]} {size(memory.bytes_in(kind))}" for kind in used)


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}{UNBREAKABLE_SPACE}x{count}" if count > 1 else name for name, count in counts.items())


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def encoding(port: Port) -> str:
    parts = []
    if port.layout:
        parts.append(port.layout)
    if port.pixels:
        parts.append(port.pixels)
    if port.scale is not None:
        parts.append(f"scale {port.scale:.7g}, zero point {port.zero_point}")
    for name, values in (("mean", port.mean), ("std", port.std)):
        if values:
            parts.append(f"{name} " + ":".join(f"{value:g}" for value in values))
    return ", ".join(parts)


def decibels(snr: float | None) -> str:
    if snr is None:
        return ""
    return "exact" if snr >= EXACT_DB else f"{snr:.1f} dB"


def samples(accuracy: Accuracy) -> str:
    return f"{accuracy.samples:,} of {plural(accuracy.available_samples, f'{accuracy.source} sample')}"


def scores(task: TaskScore) -> tuple[str, str]:
    """The program's and the float model's."""
    form = ".2%" if task.metric == "top-1" else ".4g"
    return f"{task.metric} {task.program:{form}}", f"the float model has {task.float_model:{form}}"


def agreement(output: OutputAccuracy, method: MethodReport) -> str:
    if output.rows_in_common is not None:
        return f"{output.rows_in_common:.1%} of its rows in common"
    if output.top1_agreement is None:
        return ""
    long_axes = [size for port in method.outputs if port.name == output.name for size in port.shape if size > 1]
    along = f" along axis {output.class_axis}" if output.class_axis is not None and len(long_axes) > 1 else ""
    return f"top-1 agreement {output.top1_agreement:.1%}{along}"


def weak_parts(output: OutputAccuracy) -> str:
    figures = (
        ("with its mean taken out", output.centred_snr_db),
        ("worst sample", output.worst_sample_snr_db),
        ("worst channel", output.worst_channel_snr_db),
    )
    known = (f"{name} {decibels(snr)}" for name, snr in figures if snr is not None)
    return ", ".join(figure.replace(" ", UNBREAKABLE_SPACE) for figure in known)


def outcome(advice: Advice, method: MethodReport) -> str:
    """Its gain and its cost, beside the program as it is."""
    gain = decibels(advice.snr_db).replace("exact", "an exact result")
    task = method.accuracy.task if method.accuracy else None
    if task and advice.task_score is not None:
        score, _ = scores(replace(task, program=advice.task_score))
        gain += f" and {score}"
    elif advice.helps and advice.snr_db < POOR_DB:
        gain += ", which is still poor"
    figures = (
        ("NPU cycles", method.npu_cycles, advice.npu_cycles),
        ("instructions", None if method.delegates else method.cpu_instructions, advice.cpu_instructions),
        ("SRAM", method.memory.sram_bytes, advice.sram_bytes),
    )
    costs = [f"{new / old - 1:+z.0%} {name}" for name, old, new in figures if old and new is not None]
    moved = advice.undelegated_operators - len(method.undelegated_operators or [])
    if moved > 0:
        costs.append(f"{plural(moved, 'more operator')} in float on the CPU")
    return f"{gain}, for {', '.join(costs)}" if costs else gain


def outlier(layer: LayerError) -> str:
    return f"one of its weights is {layer.outlier_ratio:,.0f} times the others" if layer.outlier_ratio else ""


def how_it_ran(method: MethodReport) -> str:
    if stream_check(method):
        return "by executing the NPU's commands"
    return "with the TOSA reference model" if method.delegates else "with the kernels' references"


def stream_check(method: MethodReport) -> str:
    counts = [delegate.checked_inputs for delegate in method.delegates if delegate.checked_inputs]
    if not counts:
        return ""
    return f"Vela's commands compute what armc asked for, bit for bit, on {plural(min(counts), 'input')}."


def instructions(method: MethodReport) -> str:
    count = f"{method.cpu_instructions:,} instructions"
    if method.cpu_cycles is not None:
        count += f", {method.cpu_cycles:,} cycles"
    return f"at least {count}" if method.unestimated_kernels else f"about {count}"


def basis_of_instructions(report: Report, method: MethodReport) -> str:
    core = FITTED_CORES.get(report.core_family or "", "M")
    if method.cpu_cycles is None:
        basis = f"An estimate from QEMU's counts on a Cortex-{core}. Instructions are not cycles."
    else:
        basis = f"For the C of --firmware. Cycles follow Arm's timings for a Cortex-{core}, with no wait states."
    if method.unestimated_kernels:
        basis += f" It leaves out {counted(method.unestimated_kernels)}."
    return basis


def speed_of_pte(method: MethodReport) -> str:
    if method.pte_instructions is None or method.cpu_cycles is None:
        return ""
    return f"The .pte takes about {method.pte_instructions:,} instructions on ExecuTorch's runtime, with CMSIS-NN."


def layer_costs(method: MethodReport) -> tuple[str, list[tuple[Layer, int]]]:
    """What the layers' time is counted in, and those that have a count."""
    if method.delegates:
        return "cycles", [(layer, layer.npu_cycles) for layer in method.layers if layer.npu_cycles]
    if method.cpu_cycles is not None:
        return "cycles", [(layer, layer.cpu_cycles) for layer in method.layers if layer.cpu_cycles]
    return "instructions", [(layer, layer.cpu_instructions) for layer in method.layers if layer.cpu_instructions]


def cycles_by_use(methods: Sequence[MethodReport]) -> Counter[str]:
    uses = Counter[str]()
    for method in methods:
        for delegate in method.delegates:
            uses += Counter(delegate.cycles_by_use)
    return uses


def limits(method: MethodReport, *, detailed: bool) -> Iterator[str]:
    """What holds the NPU back, and what would help."""
    cycles, corrected = method.npu_cycles, method.corrected_npu_cycles
    if not cycles or not corrected:
        return
    if corrected > cycles:
        yield f"With the waits for the weight decoder, which Vela leaves out: {corrected:,} cycles."
    uses = cycles_by_use([method])
    shares = (f"{use} {count / uses.total():.0%}" for use, count in uses.most_common() if 100 * count > uses.total())
    yield f"Spent on {', '.join(shares)}."
    if detailed and method.floor_cycles:
        yield f"With every MAC of the NPU busy, it would ideally take {method.floor_cycles:,} cycles."
    better = method.best_setting
    if better:
        effect = f"{better.npu_cycles:,} cycles ({better.npu_cycles / corrected - 1:+.0%})"
        yield f"With {better.flags}: {effect}, SRAM {size(better.sram_bytes)}."


def bound(layers: Sequence[Layer], *, detailed: bool) -> str:
    """What sets the pace of one layer, or of the calls of one."""
    costliest = max(layers, key=lambda layer: layer.npu_cycles or 0)
    ideal_cycles = sum(layer.floor_cycles or 0 for layer in layers)
    if detailed and ideal_cycles:
        return f"{costliest.bound or ''}, ideally{UNBREAKABLE_SPACE}{ideal_cycles:,}"
    return costliest.bound or ""


def branches(method: MethodReport) -> list[tuple[str, str, str]]:
    """Each one's kind, place and cost."""
    rows = []
    for branch in method.branches:
        count = branch.npu_cycles if method.delegates else branch.cpu_instructions
        cost = "unknown" if count is None else f"{count:,} {'cycles' if method.delegates else 'instructions'}"
        kind = f"if {branch.name}"
        if branch.name == "loop":
            kind = "loop"
            cost += f" an iteration; at most {plural(branch.most_trips or 0, 'iteration')} in calibration"
        rows.append((kind, branch.source or branch.module, cost))
    return rows


def paths(method: MethodReport) -> str:
    text = "The figures are those of the longest path."
    if method.delegates and method.least_npu_cycles is not None:
        text += f" The shortest takes {method.least_npu_cycles:,} cycles."
    return text


def repeated_weights(report: Report) -> Iterator[str]:
    for method in report.methods:
        names = list(method.repeated_weights)
        if not names:
            continue
        listed = ", ".join(names[:3])
        if len(names) > 3:
            listed += f" and {len(names) - 3} more"
        count = plural(sum(method.repeated_weights.values()), "weight")
        yield f"Each NPU job holds its own weights, so {method.name} stores {count} again: {listed}."


def working_memory(method: MethodReport) -> str:
    """What a layer's `sram_bytes` are part of."""
    return "scratch" if method.delegates else "arena"


def jobs(report: Report, method: MethodReport) -> str:
    """A delegate is ExecuTorch's name for what the CPU hands over in one go."""
    return plural(len(method.delegates), "NPU job" if unit(report) == NPU else "delegate")


def unit(report: Report) -> str:
    """Where every operator should run."""
    backends = {delegate.backend for method in report.methods for delegate in method.delegates}
    if "EthosUBackend" in backends or (report.target or "").startswith("ethos"):
        return NPU
    has_kernels = any(name.startswith("cortex_m::") for method in report.methods for name in method.cpu_operators)
    if not backends and (report.core_family or has_kernels):
        return INTEGER_KERNELS
    return DELEGATE
