"""Where the C asks the linker to put things, and through which ports the NPU then reaches them."""

from dataclasses import dataclass

from armc.facts.report import Report, System

# Plain .bss often lies in DTCM, which an NPU does not reach. Arm's evaluation kit and the SDKs that follow it place
# these names for the NPU, and any other linker script takes them for .bss.
_NPU_ARENAS = {"sram": ".bss.NoInit.activation_buf_sram", "dram": ".bss.NoInit.activation_buf_dram"}
_NPU_FAST_SCRATCH = ".bss.NoInit.ethos_u_cache"
# The driver's codes for a region: 0 and 1 lie behind the SRAM port, and 2 and 3 behind the other.
_CONSTANTS_PORTS = {"axi0": 1, "axi1": 3}
_SCRATCH_PORTS = {"sram": 0, "dram": 3}


@dataclass(frozen=True)
class Sections:
    constants: str
    arena: str
    fast_scratch: str


def sections_of(report: Report, name: str, constants: str | None) -> Sections:
    """`constants` is the section that the user asked for."""
    if report.system:
        arena = _NPU_ARENAS[report.system.scratch_memory]
    elif any(method.delegates for method in report.methods):
        arena = _NPU_ARENAS["sram"]
    else:
        arena = f".bss.{name}_arena"
    on_board = report.board.sections if report.board else {}
    return Sections(
        constants or on_board.get("constants", f".rodata.{name}_constants"),
        on_board.get("arena", arena),
        on_board.get("fast_scratch", _NPU_FAST_SCRATCH),
    )


def driver_settings(system: System | None) -> str | None:
    """Compile definitions for the driver, whose own defaults differ from one NPU to the next."""
    if system is None:
        return None
    port = system.weight_port or ("axi0" if system.weight_memory == "sram" else "axi1")  # an older record has none
    constants, scratch = _CONSTANTS_PORTS[port], _SCRATCH_PORTS[system.scratch_memory]
    return f"NPU_QCONFIG={constants} NPU_REGIONCFG_0={constants} NPU_REGIONCFG_1={scratch} NPU_REGIONCFG_2=0"
