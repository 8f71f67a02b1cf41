"""Vela's settings, resolved from an ini file, and the call that compiles a TOSA graph with them."""

import configparser
import contextlib
import importlib.util
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from armc import native
from armc.core.errors import ArmcError, UsageError, did_you_mean, first_line
from armc.targets import Npu, Target
from armc.targets.cost import Cost

STOCK_CONFIG = "Arm/vela.ini"
_MEMORIES = {"Sram": "sram", "Dram": "dram", "OnChipFlash": "flash", "OffChipFlash": "flash"}
# Where layers wait for their weights in a smaller share of the cycles, the fast decoder is not worth a trial.
_NEGLIGIBLE_WAIT = 0.01


@dataclass(frozen=True)
class VelaResult:
    commands: bytes
    weights: bytes
    scratch: int
    fast_scratch: int
    inputs: list[tuple[int, ...]]  # six sizes, the element size, the offset and the region
    outputs: list[tuple[int, ...]]
    cycles: int  # Vela's total
    decoder_waits: int  # the cycles that it leaves out: those in which a layer waits for the weight decoder
    fetch_waits: int  # those of the total in which a layer with weights waits for memory
    tables: dict[str, list[dict[str, str]]]
    settings: "Vela"  # with the decoder that was chosen

    @property
    def corrected_cycles(self) -> int:
        return self.cycles + self.decoder_waits

    @property
    def cost(self) -> Cost:
        return Cost(self.corrected_cycles, self.scratch, len(self.commands) + len(self.weights))


@dataclass(frozen=True)
class Vela:
    accelerator: str
    npu: Npu
    config: str  # the name that the record shows: never a path of this machine
    ini: str
    system_config: str
    memory_mode: str
    optimise: str
    arena_cache_size: int | None  # the user's, or armc's to meet --max-sram
    mode_cache_size: int | None
    clock_hz: float
    weight_memory: str
    scratch_memory: str
    weight_port: str  # "axi0", which leads to SRAM, or "axi1"
    # Only the U85 has these two. Its fast decoder reads larger weights; None leaves the choice to `compile`.
    fast_decoder: bool | None = None
    chaining: bool = True  # operations that are chained hand their results on inside the NPU, and run in no tiles

    @property
    def has_fast_scratch(self) -> bool:
        return self.scratch_memory != "sram"

    @property
    def is_free_with_sram(self) -> bool:
        """Whether Vela takes as much as it likes, and a goal would be one for the scratch."""
        return self.optimise == "Performance" and self.arena_cache_size is None and not self.has_fast_scratch

    def with_and_without_chaining(self) -> list["Vela"]:
        return [self, replace(self, chaining=False)] if self.npu.has_chaining else [self]

    @property
    def flags(self) -> list[str]:
        """The flags with which the stock `vela` command gives the same command stream."""
        flags = [f"--accelerator-config={self.accelerator}", f"--config={self.config}", "--output-format=raw"]
        flags += [f"--system-config={self.system_config}", f"--memory-mode={self.memory_mode}"]
        if self.optimise != "Performance":
            flags.append(f"--optimise={self.optimise}")
        if self.fast_decoder is False:
            flags.append("--disable-fwd")
        if not self.chaining:
            flags.append("--disable-chaining")
        if self.arena_cache_size is not None:
            flags.append(f"--arena-cache-size={self.arena_cache_size}")
        return flags

    def compile(self, tosa: bytes, *, tables: bool = False) -> VelaResult:
        """Raises `native.NativeError` if Vela rejects the graph."""
        if self.fast_decoder is not None or not self.npu.has_fast_decoder:
            return self._run(tosa, tables)
        compact = replace(self, fast_decoder=False)._run(tosa, tables)
        if compact.decoder_waits + compact.fetch_waits <= _NEGLIGIBLE_WAIT * compact.cycles:
            return compact
        return min(compact, replace(self, fast_decoder=True)._run(tosa, tables), key=lambda each: each.cost.weighed())

    def _run(self, tosa: bytes, tables: bool) -> VelaResult:
        disabled = []
        if not self.chaining:
            disabled.append("Grouping")
        if self.fast_decoder is False:
            disabled.append("FWD")
        limits = (self.arena_cache_size, self.mode_cache_size, _address_space(self.npu))
        arena_limit = next(limit for limit in limits if limit is not None)
        system = (
            f"[architecture]\nmacs={self.npu.macs}\ncores={self.npu.cores}\n"
            f"[vela]\nsystem_config_name={_system_name(self.npu)}\nmemory_mode_name={self.memory_mode}\n{self.ini}"
        )
        options = (
            "[compiler]\noutput_format=Raw\ncop_format=COP1\n"
            f"enable_db={str(tables or self.npu.has_fast_decoder).lower()}\n"
            f"[scheduler]\noptimize={self.optimise}\narena_size_limit={arena_limit}\n"
            f"disable_feature={'|'.join(disabled)}\ncpu_tensor_alignment=16\ntensor_allocator=HillClimb\n"
        )
        return VelaResult(**native.call("vela", self.npu.family, tosa, system, options), settings=self)


def _system_name(npu: Npu) -> str:
    """Vela 5.2 takes a port for 8 bytes wide if its system's name begins with Ethos_U55, and otherwise for 16.

    The width is a fact about the NPU, and most vendors name their systems otherwise, so Vela gets a name of armc's.
    """
    return npu.family.replace("EthosU", "Ethos_U")


def _address_space(npu: Npu) -> int:
    return 2**32 if npu.family == "EthosU55" else 2**40


def configure(
    target: Target,
    config: str | os.PathLike[str] | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    optimise: str = "Performance",
    arena_cache_size: int | None = None,
) -> Vela:
    assert target.npu
    name, parser = _read_ini(os.fspath(config or STOCK_CONFIG))
    system_config, system = _section(parser, name, "System_Config", system_config, target.npu.system_config)
    memory_mode, mode = _section(parser, name, "Memory_Mode", memory_mode, target.npu.memory_mode)
    if arena_cache_size is not None and not 0 <= arena_cache_size <= _address_space(target.npu):
        raise UsageError(f"--arena-cache-size {arena_cache_size:,} is more than {target.name} can address")

    def port_of(area: str) -> str:
        return mode.get(f"{area}_mem_area", "Axi0").lower()

    def memory(area: str) -> str:
        port = f"{port_of(area)}_port"
        if system.get(port) not in _MEMORIES:
            known = ", ".join(_MEMORIES)
            raise ArmcError(f"{name}: {system_config} needs {port} to be one of {known}, not {system.get(port)!r}")
        return _MEMORIES[system[port]]

    def number(section: dict[str, str], key: str) -> float:
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= float(section[key]) < float("inf"):
                return float(section[key])
        raise ArmcError(f"{name}: {key} must be a number, not {section.get(key)!r}")

    if memory("arena") == "flash" or memory("cache") != "sram":
        raise UsageError(f"{memory_mode} does not suit {system_config}: its scratch would not be in writable memory")
    # Vela's own parser reads less than Python's does, so it gets the two sections in their plainest form.
    sections = {f"System_Config.{_system_name(target.npu)}": system, f"Memory_Mode.{memory_mode}": mode}
    ini = ""
    for title, keys in sections.items():
        ini += f"[{title}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())
    for key in system.keys() - {"axi0_port", "axi1_port"}:
        if key.endswith(("_scale", "_length", "_latency", "_reads", "_writes", "_used")):
            number(system, key)
    if not number(system, "core_clock"):
        raise ArmcError(f"{name}: core_clock must be more than zero")
    cache_size = int(number(mode, "arena_cache_size")) if "arena_cache_size" in mode else None
    return Vela(
        accelerator=target.name,
        npu=target.npu,
        config=name,
        ini=ini,
        system_config=system_config,
        memory_mode=memory_mode,
        optimise=optimise,
        arena_cache_size=arena_cache_size,
        mode_cache_size=cache_size,
        clock_hz=number(system, "core_clock"),
        weight_memory=memory("const"),
        scratch_memory=memory("arena"),
        weight_port=port_of("const"),
    )


class _Ini(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        """Vela's keys are in lower case, but for the memory that some begin with."""
        key = optionstr.lower()
        memory = next((name for name in _MEMORIES if key.startswith(f"{name.lower()}_")), "")
        return memory + key[len(memory) :]


def _read_ini(config: str) -> tuple[str, configparser.ConfigParser]:
    package: Any = importlib.util.find_spec("ethosu")
    bundled = [Path(folder, "config_files", config) for folder in package.submodule_search_locations]
    stock = next((path for path in bundled if not os.path.isabs(config) and path.is_file()), None)
    path = Path(config) if config != STOCK_CONFIG and Path(config).is_file() else stock or Path(config)
    parser = _Ini(inline_comment_prefixes=(";", "#"), interpolation=None)
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
        parser.read_string("\n".join(line.strip() for line in text.splitlines()), source=path.name)
    except OSError as error:
        raise ArmcError(f"cannot read the Vela configuration {config}: {error.strerror}") from error
    except configparser.Error as error:
        raise ArmcError(
            f"{config} is not a Vela ini file: {first_line(Exception(' '.join(str(error).split())))}"
        ) from error
    return (config if path is stock else path.name), parser


def _section(
    parser: configparser.ConfigParser, file: str, kind: str, asked: str | None, default: str
) -> tuple[str, dict[str, str]]:
    """The name and the keys of one section, with those that it inherits."""
    known = [title.removeprefix(f"{kind}.") for title in parser.sections() if title.startswith(f"{kind}.")]
    name, flag = asked or default, "--" + kind.lower().replace("_", "-")
    if name not in known:
        fault = f"{file} has no {flag} {name}.{did_you_mean(name, known)}" if asked else f"{file} needs {flag}."
        raise UsageError(f"{fault} It has: {', '.join(known) or f'no [{kind}.NAME] section'}")
    keys: dict[str, str] = {}
    title, seen = f"{kind}.{name}", set()
    while title:
        if title in seen or not parser.has_section(title):
            raise ArmcError(f"{file}: {name} inherits from {title}, which is missing or inherits from itself")
        seen.add(title)
        keys = {**parser[title], **keys}
        title = keys.pop("inherit", "")
    return name, keys
