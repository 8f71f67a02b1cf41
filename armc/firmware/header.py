"""The program as a header for C and C++, with all that the firmware has to know of it."""

import hashlib
from collections.abc import Iterator, Mapping

from armc.c.syntax import c_type, check_names, literal, rows
from armc.core.errors import UsageError
from armc.facts.report import MethodReport, Port, Report
from armc.pte import reader
from armc.report import stream_views
from armc.schedule import Schedule, Tensor
from armc.tflite.job import is_tflite


def c_header(data: bytes, report: Report, name: str, section: str | None = None) -> str:
    """`name` is the array. The macros take it in capitals, less a last _pte."""
    check_names(name, section)
    if is_tflite(data):
        raise UsageError("--header is for ExecuTorch's runtime, which takes no .tflite. --firmware takes either")
    data, prefix = reader.unbundled(data), name.upper().removesuffix("_PTE")
    schedules = {each.name: each for each in reader.read(data)}
    if report.board and not section:
        section = report.board.sections.get("constants")
    lines = [
        "/* An ExecuTorch program, written by armc. */",
        f"#ifndef {prefix}_PTE_H",
        f"#define {prefix}_PTE_H",
        "",
        "#include <stdint.h>",
        "",
        *_settings(prefix, data, report),
        "/* real = (stored - ZERO_POINT) * SCALE */",
        *_edges(prefix, report.main, schedules[report.main.name]),
        *_state(prefix, name, report, schedules),
        *_methods(prefix, report, schedules),
        "/* The NPU reads this in place, so it must be 16-byte aligned, in memory that the NPU can reach. */",
        *_array(name, data, section),
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _settings(prefix: str, data: bytes, report: Report) -> Iterator[str]:
    """Those of the runner's build."""
    system, uses = report.system, {use.name: use.bytes for use in report.memory.uses}
    general = {
        "TARGET": report.target,
        "SYSTEM_CONFIG": system.system_config if system else None,
        "MEMORY_MODE": system.memory_mode if system else None,
        "CORE_FAMILY": report.core_family,
        "PTE_SIZE": len(data),
        "SHA256": hashlib.sha256(data).hexdigest(),
    }
    pools = {
        "ARENA_SIZE": (uses.get("arena") or 0) + (uses.get("state") or 0),
        "SCRATCH_SIZE": uses.get("scratch", 0),
        "FAST_SCRATCH_SIZE": uses.get("fast_scratch", 0),
    }
    kernels = sorted({kernel for method in report.methods for kernel in method.kernels})
    yield from _defines(prefix, general)
    yield "\n/* The least pool sizes. The arena holds the state too; the runtime's own structures come on top. */"
    yield from _defines(prefix, pools)
    yield "\n/* The kernels to link, as EXECUTORCH_SELECT_OPS_LIST takes them. */"
    yield from _defines(prefix, {"KERNELS": ",".join(kernels)})
    yield ""


def _state(prefix: str, name: str, report: Report, schedules: Mapping[str, Schedule]) -> Iterator[str]:
    states: dict[str, tuple[Port, Tensor]] = {}
    for method in report.methods:
        for port, tensor in zip(method.state, schedules[method.name].state, strict=False):
            states.setdefault(port.name, (port, tensor))
    yield from _defines(prefix, {"STATE_COUNT": len(states)})
    for index, (port, tensor) in enumerate(states.values()):
        yield from _port(f"{prefix}_STATE{index}", port, tensor)
        if tensor.storage.data is not None:
            yield from _array(f"{name}_state{index}_reset", bytes(tensor.storage.data), None)
    yield ""


def _methods(prefix: str, report: Report, schedules: Mapping[str, Schedule]) -> Iterator[str]:
    if len(report.methods) == 1:
        return
    yield "/* Give all the methods the same arenas, and load each of them before the first call. */"
    yield from _defines(prefix, {"METHOD_COUNT": len(report.methods)})
    yield ""
    for index, method in enumerate(report.methods):
        own = f"{prefix}_METHOD{index}"
        yield from _defines(own, {"NAME": method.name, "ARENA_SIZES": method.arena_bytes})
        yield from _edges(own, method, schedules[method.name])


def _edges(prefix: str, method: MethodReport, program: Schedule) -> Iterator[str]:
    for side, ports, values in (("INPUT", method.inputs, program.inputs), ("OUTPUT", method.outputs, program.outputs)):
        yield from _defines(prefix, {f"{side}_COUNT": len(ports)})
        for index, (port, tensor) in enumerate(zip(ports, (x for x in values if isinstance(x, Tensor)), strict=False)):
            yield from _port(f"{prefix}_{side}{index}", port, tensor)
            macros = stream_views.port_macros(stream_views.streamed_port(method, port))
            yield from _defines(f"{prefix}_{side}{index}", {key.upper(): value for key, value in macros.items()})
        yield ""


def _port(prefix: str, port: Port, tensor: Tensor) -> Iterator[str]:
    yield from _defines(
        prefix,
        {
            "NAME": port.name,
            "LAYOUT": port.layout,
            "PIXELS": port.pixels,
            "RANK": len(port.shape),
            "BYTES": tensor.nbytes,
        },
    )
    yield f"#define {prefix}_TYPE {c_type(tensor.dtype)}"
    yield from _defines(prefix, {"SHAPE": port.shape or [1], "SCALE": port.scale, "ZERO_POINT": port.zero_point})
    yield from _defines(prefix, {"MEAN": port.mean, "STD": port.std})
    if port.classes:
        yield from _defines(prefix, {"CLASSES": port.classes, "CLASS_COUNT": len(port.classes)})


def _defines(prefix: str, values: Mapping[str, object]) -> Iterator[str]:
    return (f"#define {prefix}_{key} {literal(value)}" for key, value in values.items() if value is not None)


def _array(name: str, data: bytes, section: str | None) -> Iterator[str]:
    attributes = "aligned(16), unused"
    if section:
        attributes += f', section("{section}")'
    yield f"static const uint8_t {name}[{len(data)}] __attribute__(({attributes})) = {{"
    yield from rows(data)
    yield "};"
