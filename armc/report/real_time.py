"""How much of the NPU's or the core's time a stream takes, where an input's rate says how often the calls come."""

import math

from armc.facts.report import MethodReport, Report
from armc.facts.streams import RealTime

# With no board, a core is taken to be one of the faster chips that have it, so that a warning holds for most others.
_FAST_CORE_MHZ = {
    "cortex-m0": 48, "cortex-m0plus": 133, "cortex-m3": 120, "cortex-m23": 96, "cortex-m4": 180, "cortex-m7": 600,
    "cortex-m33": 250, "cortex-m35p": 250, "cortex-m55": 400, "cortex-m85": 480,
}  # fmt: skip
_LEAST_RATE_OF_SOUND = 4000  # in Hz


def add_real_time(report: Report, core_mhz: float | None = None) -> None:
    """Also what the layers cost that a stream computes again. `core_mhz` is the board's, if there is one."""
    for method in report.methods:
        _add_costs_of_recomputing(method)
        load = method.real_time = _load(report, method, core_mhz or _FAST_CORE_MHZ.get(report.target or ""))
        if load and load.share > 1:
            remedy = (
                "a larger step, a smaller model or a faster chip"
                if method.stream
                else "a smaller model or a faster chip"
            )
            report.warnings.append(f"{method.name} cannot keep up in real time: {sentence(load)}. Take {remedy}.")


def sentence(load: RealTime) -> str:
    share = f"{load.share:.0%}" if load.share >= 0.1 else f"{100 * load.share:.2g}%"
    amount = "about" if load.unit == "NPU" else "at least"
    calls = f"{load.calls_per_second:,.4g} calls a second"
    return f"{calls} take {amount} {share} of the {load.unit} at {load.clock_hz / 1e6:g} MHz"


def _load(report: Report, method: MethodReport, core_mhz: float | None) -> RealTime | None:
    calls = _calls_per_second(method)
    cycles = method.corrected_npu_cycles or method.npu_cycles
    if calls and cycles and report.system:
        return RealTime(calls, "NPU", report.system.clock_hz, calls * cycles / report.system.clock_hz)
    cycles = method.cpu_cycles or method.cpu_instructions
    if calls and cycles and core_mhz:
        return RealTime(calls, "core", core_mhz * 1e6, calls * cycles / (core_mhz * 1e6))
    return None


def _calls_per_second(method: MethodReport) -> float | None:
    steps = {each.name: each.step for each in method.stream.inputs} if method.stream else {}
    for port in method.inputs:
        files = port.files
        if not files or not files.rate:
            continue
        if port.name in steps:
            return files.rate / steps[port.name]
        if files.hop:
            return files.rate / files.hop
        # A model with state of its own is fed each sample once. With none, its windows may overlap by any amount.
        values = math.prod(port.shape)
        if method.state and files.columns:
            return files.rate * len(files.columns) / values
        if method.state and files.rate >= _LEAST_RATE_OF_SOUND and values == max(port.shape, default=1):
            return files.rate / values
    return None


def _add_costs_of_recomputing(method: MethodReport) -> None:
    layers = {(layer.operator, layer.module, layer.source): layer for layer in method.layers}
    for each in method.stream.recomputed if method.stream else ():
        layer = layers.get((each.operator, each.module, each.source))
        if layer:
            each.npu_cycles, each.cpu_instructions = layer.npu_cycles, layer.cpu_instructions
