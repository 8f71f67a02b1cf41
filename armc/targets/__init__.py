"""What armc compiles for. Code asks what a target can do, never what it is called."""

from dataclasses import dataclass
from typing import Literal

from armc.core.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Npu:
    family: str
    macs: int
    system_config: str
    memory_mode: str
    cores: int = 1
    has_fast_decoder: bool = False
    has_chaining: bool = False
    has_sparsity: bool = False  # it takes half the time where two of each four weights are zero

    def cycles_for(self, products: int) -> int:
        """With every multiplier busy."""
        return -(-products // (self.macs * self.cores))


@dataclass(frozen=True)
class Core:
    name: str
    family: Literal["MVE", "DSP", "scalar"]


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    backend: Literal["EthosUBackend", "TOSABackend", "VgfBackend"] | None
    npu: Npu | None = None
    core: Core | None = None
    has_int: bool = True
    has_int16: bool = True
    has_float: bool = False
    has_bool: bool = True  # with it come comparisons, SELECT, and the logical and bitwise operators
    has_gather: bool = True  # and SCATTER, and INTDIV
    has_int16_matmul: bool = True
    has_slow_flash: bool = False  # constants come over a narrow port of their own
    tosa_spec: str = ""


def _ethos_u(series: int, macs: int, system_config: str, memory_mode: str) -> Target:
    cores = 2 if (series, macs) == (65, 512) else 1
    is_u85 = series == 85
    npu = Npu(
        f"EthosU{series}",
        macs // cores,
        system_config,
        memory_mode,
        cores,
        has_fast_decoder=is_u85,
        has_chaining=is_u85,
        has_sparsity=is_u85,
    )
    return Target(
        f"ethos-u{series}-{macs}",
        f"Ethos-U{series} NPU with {macs} MACs a cycle",
        "EthosUBackend",
        npu,
        has_bool=is_u85,
        has_gather=is_u85,
        has_int16_matmul=is_u85,
        has_slow_flash=series == 55,
        tosa_spec="TOSA-1.0+INT+int16+int4+" + ("cf" if is_u85 else "u55"),
    )


CORES = {
    core.name: core
    for core in (
        *(Core(f"cortex-{name}", "scalar") for name in ("m0", "m0plus", "m3", "m23")),
        *(Core(f"cortex-{name}", "DSP") for name in ("m4", "m7", "m33", "m35p")),
        *(Core(f"cortex-{name}", "MVE") for name in ("m55", "m85")),
    )
}

TARGETS = (
    *(_ethos_u(55, macs, "Ethos_U55_High_End_Embedded", "Shared_Sram") for macs in (32, 64, 128, 256)),
    *(_ethos_u(65, macs, "Ethos_U65_High_End", "Dedicated_Sram_384KB") for macs in (256, 512)),
    *(_ethos_u(85, macs, "Ethos_U85_SYS_DRAM_Mid", "Sram_Only") for macs in (128, 256, 512, 1024, 2048)),
    *(Target(name, f"Cortex-M core of the {core.family} family", None, core=core) for name, core in CORES.items()),
    Target("TOSA-1.0+INT", "TOSA, int8", "TOSABackend", has_int16=False, tosa_spec="TOSA-1.0+INT"),
    Target("TOSA-1.0+INT+int16", "TOSA, int8 and int16", "TOSABackend", tosa_spec="TOSA-1.0+INT+int16"),
    Target("TOSA-1.0+FP", "TOSA, float32", "TOSABackend", has_int=False, has_float=True, tosa_spec="TOSA-1.0+FP"),
    Target(
        "vgf", "Vulkan ML, float32 or integer", "VgfBackend", has_float=True, tosa_spec="TOSA-1.0+FP+INT+int4+int16"
    ),
)


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace("m0+", "m0plus")


def find_target(name: str) -> Target:
    for target in TARGETS:
        if _plain(target.name) == _plain(name):
            return target
    hint = did_you_mean(name, (target.name for target in TARGETS))
    raise UsageError(f"unknown target {name!r}.{hint} `armc targets` lists them all.")


def find_core(name: str) -> Core:
    core = CORES.get(_plain(name)) or CORES.get(f"cortex-{_plain(name)}")
    if core:
        return core
    raise UsageError(f"unknown core {name!r}.{did_you_mean(name, CORES)} It is one of {', '.join(CORES)}, or none.")
