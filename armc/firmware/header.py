"""The program as a header for C and C++, with all that the firmware has to know of it."""

import hashlib
from collections.abc import Iterator, Mapping

from armc.c.syntax import c_type, check_names, literal, rows
from armc.core.errors import UsageError
from armc.pte import reader
from armc.report import stream_views
from armc.report.model import MethodReport, Port, Report
from armc.schedule import Schedule, Tensor
from armc.tflite.job import is_tflite


def c_header(data: bytes, report: Report, name: str, section: str | None = None) -> str:
    """`name` is the array. The macros take it in capitals, less a last _pte."""
    check_names(name, section)
    if is_tflite(data):
        raise UsageError("--header is for ExecuTorch's runtime, which takes no .tflite. --firmware takes either")
    data, method, system = reader.unbundled(data), report.main, report.system
    programs, prefix = {each.name: each for each in reader.read(data)}, name.upper().removesuffix("_PTE")
    uses = {use.name: use.bytes for use in report.memory.uses}
    general = {
        "TARGET": report.target,
        "SYSTEM_CONFIG": system and system.system_config,
        "MEMORY_MODE": system and system.memory_mode,
        "CORE_FAMILY": report.core_family,
        "PTE_SIZE": len(data),
        "SHA256": hashlib.sha256(data).hexdigest(),
    }
    pools = {
        "ARENA_SIZE": (uses.get("arena") or 0) + (uses.get("state") or 0),
        "SCRATCH_SIZE": uses.get("scratch", 0),
        "FAST_SCRATCH_SIZE": uses.get("fast_scratch", 0),
    }
    lines = ["/* An ExecuTorch program, written by armc. */", f"#ifndef {prefix}_PTE_H", f"#define {prefix}_PTE_H", ""]
    lines += ["#include <stdint.h>", "", *_defines(prefix, general), ""]
    lines += ["/* The least pool sizes. The arena holds the state too; the runtime's own structures come on top. */"]
    lines += [*_defines(prefix, pools), "", "/* The kernels to link, as EXECUTORCH_SELECT_OPS_LIST takes them. */"]
    lines += [
        *_defines(
            prefix, {"KERNELS": ",".join(sorted({kernel for each in report.methods for kernel in each.kernels}))}
        ),
        "",
        "/* real = (stored - ZERO_POINT) * SCALE */",
    ]
    lines += _edges(prefix, method, programs[method.name])
    states: dict[str, tuple[Port, Tensor]] = {}
    for each in report.methods:
        for port, tensor in zip(each.state, programs[each.name].state, strict=False):
            states.setdefault(port.name, (port, tensor))
    lines += _defines(prefix, {"STATE_COUNT": len(states)})
    for index, (port, tensor) in enumerate(states.values()):
        lines += _port(f"{prefix}_STATE{index}", port, tensor)
        if tensor.storage.data is not None:
            lines += _array(f"{name}_state{index}_reset", bytes(tensor.storage.data), None)
    lines.append("")
    if len(report.methods) > 1:
        lines += ["/* Give all the methods the same arenas, and load each of them before the first call. */"]
        lines += [*_defines(prefix, {"METHOD_COUNT": len(report.methods)}), ""]
        for index, each in enumerate(report.methods):
            own = f"{prefix}_METHOD{index}"
            lines += _defines(own, {"NAME": each.name, "ARENA_SIZES": each.arena_bytes})
            lines += _edges(own, each, programs[each.name])
    lines += ["/* The NPU reads this in place, so it must be 16-byte aligned, in memory that the NPU can reach. */"]
    return "\n".join([*lines, *_array(name, data, section), "", "#endif", ""])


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
        prefix, {"NAME": port.name, "LAYOUT": port.layout, "RANK": len(port.shape), "BYTES": tensor.nbytes}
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
