"""A board: its NPU and core, their clocks, its memories, and where its SDK puts things."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from armc.targets import Target, find_target
from armc.targets.vela import Vela, configure

KINDS = {"flash": "flash", "sram": "SRAM", "dram": "DRAM"}  # of memory, each with its usual name


@dataclass(frozen=True)
class Memory:
    name: str  # the vendor's
    kind: str
    kib: float = 0  # 0 sets no limit


@dataclass(frozen=True)
class Place:
    """Where the weights may lie, with the settings that tell Vela so. None stands for the board's own."""

    memory: str | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    section: str | None = None
    notes: str = ""  # for the report of a program that has them there


@dataclass(frozen=True)
class Sections:
    """Those that the SDK's linker script puts where the NPU reaches them."""

    arena: str | None = None
    dram_arena: str | None = None
    fast_scratch: str | None = None


@dataclass(frozen=True)
class Board:
    """Its fields are the keys of its file, which `docs/boards.md` explains."""

    name: str
    target: str
    title: str = ""
    notes: str = ""
    npu_mhz: float | None = None
    core: str | None = None
    core_mhz: float | None = None
    config: str | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    memories: list[Memory] = field(default_factory=list)
    weights: list[Place] = field(default_factory=list)  # the vendor's default first
    sections: Sections = Sections()
    firmware_kib: float = 0
    runtime: str = ""
    steps: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)  # keys, and names of memories
    sources: dict[str, str] = field(default_factory=dict)
    path: Path | None = None  # of its file

    def memory(self, kind: str) -> Memory:
        """The first of that kind. If it lists none, one of unknown size."""
        return next((each for each in self.memories if each.kind == kind), Memory(KINDS[kind], kind))

    @property
    def systems(self) -> set[str | None]:
        return {self._completed(place).system_config for place in (Place(), *self.weights)}

    def places(self, system_config: str | None, memory_mode: str | None) -> list[Place]:
        """Those that agree with the settings that the user gave. If none does, one with just those settings."""
        agreeing = [
            place
            for place in map(self._completed, self.weights)
            if system_config in (None, place.system_config) and memory_mode in (None, place.memory_mode)
        ]
        return agreeing or [self._completed(Place(None, system_config, memory_mode))]

    def _completed(self, place: Place) -> Place:
        """With the board's settings for those that it leaves out, or else the NPU's defaults."""
        npu = find_target(self.target).npu
        if not npu:
            return place
        system = place.system_config or self.system_config or npu.system_config
        return replace(
            place, system_config=system, memory_mode=place.memory_mode or self.memory_mode or npu.memory_mode
        )


@dataclass(frozen=True)
class Setup:
    """A board as one program uses it."""

    board: Board
    place: Place
    weights: Memory
    working: Memory  # for the scratch, the tensors and the state
    vela: Vela | None = None
    later_places: Sequence[Place] = ()

    @staticmethod
    def of(board: Board, place: Place, weight_kind: str, working_kind: str) -> "Setup":
        """Vela has few names for memories, so vendors give theirs whichever is left: a place's own name counts."""
        named = (memory for memory in board.memories if memory.name == place.memory)
        return Setup(board, place, next(named, board.memory(weight_kind)), board.memory(working_kind))

    @property
    def cache(self) -> Memory:
        """For fast scratch."""
        return self.board.memory("sram")

    @property
    def sram_bytes(self) -> int | None:
        """Of the SRAM that it uses, which is what a schedule has to fit."""
        used = {memory for memory in (self.weights, self.working, self.cache) if memory.kind == "sram"}
        return int(1024 * sum(each.kib for each in used)) if all(each.kib for each in used) else None


def set_up(
    board: Board,
    target: Target,
    config: str | os.PathLike[str] | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    optimise: str = "Performance",
    arena_cache_size: int | None = None,
) -> Setup:
    """The arguments are the user's flags, which override the board's settings."""
    if not target.npu:
        return _for_core_alone(board)
    own_npu = find_target(board.target).npu
    if not own_npu or own_npu.family != target.npu.family:  # its settings for Vela are for another NPU
        board = replace(
            board, target=target.name, npu_mhz=None, config=None, system_config=None, memory_mode=None, weights=[]
        )
    place, *later_places = board.places(system_config, memory_mode)
    vela = configure(target, config or board.config, place.system_config, place.memory_mode, optimise, arena_cache_size)
    if board.npu_mhz and not config and place.system_config in board.systems:
        vela = replace(vela, clock_hz=board.npu_mhz * 1e6)
    setup = Setup.of(board, place, vela.weight_memory, vela.scratch_memory)
    return replace(setup, vela=replace(vela, weight_memory=setup.weights.kind), later_places=later_places)


def _for_core_alone(board: Board) -> Setup:
    """Weights are copied to SRAM only for an NPU's sake."""
    setups = [Setup.of(board, place, "flash", "sram") for place in (*board.weights, Place())]
    first, *later = (setup for setup in setups if setup.weights.kind != "sram")
    return replace(first, later_places=[setup.place for setup in later if setup.place.memory])
