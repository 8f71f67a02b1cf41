"""What a compile can be asked for. Checking it needs no torch, so a usage error comes at once."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.core.formats import Format
from armc.targets import Core, Target, find_core, find_target
from armc.targets.board import Board, Setup, set_up
from armc.targets.board_files import find_board
from armc.targets.vela import Vela, configure

Path = str | os.PathLike[str]
MAX_TENSOR_ELEMENTS = 2**28
FIGURES = ("flash", "cycles", "sram")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_INPUT_TYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


def parse_size(text: str | int) -> int:
    """Bytes from 512K, 1.5MiB or 4096. K and M are powers of two."""
    match = re.fullmatch(r"(\d+(?:[_,]\d{3})*(?:\.\d+)?)\s*(?:([kmg])i?)?b?", str(text).strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it as 512K, 2MiB or plain bytes")
    return int(float(match[1].replace(",", "")) * _UNITS[match[2] or ""])


def parse_count(text: str | int) -> int:
    """A whole number from 2000000, 2_000_000, 2e6 or 2M. Here K and M are powers of ten."""
    match = re.fullmatch(r"(\d+(?:[_,]\d{3})*(?:\.\d+)?(?:e\d{1,2})?)\s*([kmg]?)", str(text).strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a count; write it as 2000000 or 2M")
    return round(float(match[1].replace(",", "")) * 1000 ** list(_UNITS).index(match[2]))


def parse_number(text: str | float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UsageError(f"{text!r} is not a number")


def parse_percent(text: str | float) -> float:
    return parse_number(str(text).strip().removesuffix("%"))


def parse_input(text: str) -> tuple[tuple[int, ...], str]:
    """A shape and a type from 1x3x224x224 or 1x16:int64."""
    sizes, _, dtype = (part.strip() for part in text.lower().partition(":"))
    dtype = {"": "float32", "float": "float32", "long": "int64"}.get(dtype, dtype)
    if not re.fullmatch(r"[1-9]\d*(\s*[x,]\s*[1-9]\d*)*", sizes):
        raise UsageError(f"--inputs {text}: write a shape such as 1x3x224x224 or 1x16:int64")
    if dtype not in _INPUT_TYPES:
        raise UsageError(f"--inputs {text}: unknown type {dtype}.{did_you_mean(dtype, _INPUT_TYPES)}")
    shape = tuple(map(int, re.split("[x,]", sizes)))
    check_size(f"--inputs {text}", math.prod(shape))
    return shape, dtype


def check_size(what: str, elements: int) -> None:
    if elements > MAX_TENSOR_ELEMENTS:
        raise ArmcError(f"{what} has {elements:,} elements; armc takes {MAX_TENSOR_ELEMENTS:,} at the most")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `armc.compile`. Each is the flag of the same name, which `docs/commands.md` explains."""

    target: str = ""  # by default the board's
    board: Board | Path | None = None
    int8: bool = False
    int16: bool = False
    fold_quantize: bool = True
    state: Mapping[str, str | int] = field(default_factory=dict)
    stream: Mapping[str, str] = field(default_factory=dict)
    input_format: Mapping[str, str] = field(default_factory=dict)
    output_format: Mapping[str, str] = field(default_factory=dict)
    int_io: bool = False
    nhwc_io: bool = False
    int16_layer: Sequence[str] = ()
    cpu_layer: Sequence[str] = ()
    cpu: str | None = None
    config: Path | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    optimise: str = "Performance"
    arena_cache_size: int | str | None = None
    max_sram: int | str | None = None
    max_drop: float | None = None
    min_agreement: float | None = None
    minimize: str | None = None
    plan: Path | None = None
    intermediates: Path | None = None
    verify: bool = True
    verify_samples: int | None = None
    explain_error: bool = False
    strip: bool = False
    as_firmware: bool = False  # --max-sram is to be met by the C of --firmware
    as_tflite: bool = False  # it is to take the form of --tflite too, whose inputs and outputs are integers
    progress: Callable[[str], None] = lambda step: None
    counter: Callable[[int, int], None] = lambda done, total: None  # of the samples that are verified
    trial: Callable[[str], None] = lambda outcome: None  # of each of a search's trials

    def __post_init__(self) -> None:
        self._take_chips_from_board()
        target = self.resolved_target
        if self.as_tflite:
            if not target.npu:
                raise UsageError(f"--tflite is for Ethos-U targets, and {target.name} is none")
            object.__setattr__(self, "int8", self.int8 or not self.int16)
            object.__setattr__(self, "int_io", True)
        for name in ("int16_layer", "cpu_layer"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        if self.quantized and not target.has_int:
            raise UsageError(f"{target.name} is a float target: drop --int, or use TOSA-1.0+INT")
        if (self.int16 or self.int16_layer) and not target.has_int16:
            instead = "use TOSA-1.0+INT+int16" if target.backend else "its kernels are int8, so use --int"
            raise UsageError(f"{target.name} has no int16 operators: {instead}")
        if self.optimise.capitalize() not in ("Performance", "Size"):
            raise UsageError(f"--optimise is Performance or Size, not {self.optimise!r}")
        vela_flags = (self.config, self.system_config, self.memory_mode, self.arena_cache_size)
        if not target.npu and any(flag is not None for flag in vela_flags):
            raise UsageError(f"Vela's settings are for Ethos-U targets, and {target.name} is none")
        if self.cpu and self.core != target.core and not target.npu:
            raise UsageError(f"--cpu names the core beside an Ethos-U, and {target.name} is none")
        if self.as_firmware and not (target.npu or target.core):
            raise UsageError(f"--firmware is for Ethos-U and Cortex-M targets, and {target.name} is neither")
        if self.verify_samples is not None and not (
            isinstance(self.verify_samples, Integral) and self.verify_samples > 0
        ):
            raise UsageError(f"--verify-samples is a whole number of 1 or more, not {self.verify_samples!r}")
        for spec in self.input_format.values():
            Format.parse(spec).check_for_input()
        for spec in self.output_format.values():
            Format.parse(spec).check_for_output()
        if self.max_sram is not None:
            parse_size(self.max_sram)
        self._check_search()
        _ = self.vela, self.core
        if self.max_sram is None and self.setup:
            object.__setattr__(self, "max_sram", self.setup.sram_bytes)

    def _take_chips_from_board(self) -> None:
        if self.board is None:
            if not self.target:
                raise UsageError("name a --board from `armc boards`, or a --target from `armc targets`")
            return
        board = self.board if isinstance(self.board, Board) else find_board(self.board)
        object.__setattr__(self, "board", board)
        object.__setattr__(self, "target", self.target or board.target)
        target = self.resolved_target
        if not (target.npu or target.core):
            raise UsageError(f"--board is for Ethos-U and Cortex-M targets, and {target.name} is neither")
        if target.npu:
            object.__setattr__(self, "cpu", self.cpu or board.core)

    def _check_search(self) -> None:
        target, figure = self.resolved_target, self.minimize
        if figure is not None and self.plan is not None:
            raise UsageError("--plan builds with no search, so drop either it or --minimize")
        if (figure is not None or self.plan is not None) and not self.quantized:
            raise UsageError(f"--{'plan' if figure is None else 'minimize'} is for quantized models: add --int")
        if figure not in (None, *FIGURES):
            raise UsageError(
                f"--minimize takes flash, cycles or sram, not {figure!r}.{did_you_mean(str(figure), FIGURES)}"
            )
        if not target.npu and (figure == "cycles" or (figure == "sram" and target.backend)):
            what = "cycles are" if figure == "cycles" else "delegates' SRAM is"
            raise UsageError(f"--minimize {figure} needs an Ethos-U target: on {target.name}, the {what} unknown")

    def require_quantization(self) -> None:
        """For a float model."""
        if not self.quantized and not self.resolved_target.has_float:
            raise UsageError(f"{self.resolved_target.name} runs integers only and the model is float: add --int")

    @property
    def scores_every_sample(self) -> bool:
        return self.max_drop is not None or self.min_agreement is not None

    @property
    def follows_a_search(self) -> bool:
        """Whether its trades come from --minimize, now or through a saved plan."""
        return bool(self.minimize or self.plan)

    @property
    def quantized(self) -> bool:
        return self.int8 or self.int16

    @functools.cached_property
    def resolved_target(self) -> Target:
        return find_target(self.target)

    @property
    def core(self) -> Core | None:
        """The core whose integer kernels may be used."""
        if not self.cpu:
            return self.resolved_target.core
        return None if self.cpu.lower() == "none" else find_core(self.cpu)

    @property
    def has_cortex_m_edges(self) -> bool:
        return bool(self.core or (self.resolved_target.npu and not self.cpu))

    @functools.cached_property
    def setup(self) -> Setup | None:
        """The board, with these flags in place of its own settings."""
        if not isinstance(self.board, Board):
            return None
        return set_up(self.board, self.resolved_target, *self._vela_flags)

    @functools.cached_property
    def vela(self) -> Vela | None:
        if not self.resolved_target.npu:
            return None
        return self.setup.vela if self.setup else configure(self.resolved_target, *self._vela_flags)

    @property
    def _vela_flags(self) -> tuple[Path | None, str | None, str | None, str, int | None]:
        cache = None if self.arena_cache_size is None else parse_size(self.arena_cache_size)
        return self.config, self.system_config, self.memory_mode, self.optimise.capitalize(), cache
