"""The report's part on the board that a program is for."""

from dataclasses import dataclass, field


@dataclass
class BoardMemory:
    name: str  # the vendor's
    kind: str  # "flash", "sram" or "dram"
    bytes: int | None  # None sets no limit
    holds: list[str]  # of "weights", "tensors" and "fast_scratch"
    used_bytes: int | None = None  # by the form of the program that ships

    @property
    def fits(self) -> bool:
        return self.bytes is None or (self.used_bytes is not None and self.used_bytes <= self.bytes)


@dataclass
class OnBoard:
    name: str
    title: str
    core: str | None
    core_mhz: float | None
    memories: list[BoardMemory]  # those that the program uses
    firmware_bytes: int | None  # the limit on an image, into which the plain C is linked
    sections: dict[str, str]  # for "constants", "arena" and "fast_scratch", where the SDK has one
    guessed: list[str]  # the keys of the board's file, and the memories, that no source confirms
    notes: str
    steps: list[str]  # to build the C with its SDK
    cpu_milliseconds: dict[str, float] = field(default_factory=dict)  # of each method as plain C

    @property
    def fits(self) -> bool:
        return all(memory.fits for memory in self.memories)

    def memory_of(self, use: str) -> BoardMemory:
        """For the name of one of the report's uses of memory."""
        return next(memory for memory in self.memories if role_of(use) in memory.holds)


def role_of(use: str) -> str:
    if use in ("program", "constants", "code"):
        return "weights"
    return "fast_scratch" if use == "fast_scratch" else "tensors"
