"""The three families of cores: how each sets and moves a register, loops and calls, and what its instructions take.

The cycles are for memory with no wait states. They follow Arm's Technical Reference Manuals for the M0+, with its fast
multiplier, and for the M4, and the pipes of LLVM's scheduling model for the M55.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from armc.codegen.assembly import Assembly, Family

_MULTIPLE = ("ldm", "stm", "push", "pop")
_LITTLE_ENDIAN_THUMB = "defined(__THUMBEL__)"


def listed(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def _listed_count(instruction: str) -> int:
    return instruction.partition("{")[2].count(",") + 1


def _among(used: Sequence[str], first: int, last: int) -> list[str]:
    return [f"r{number}" for number in range(first, last + 1) if f"r{number}" in used]


class Thumb(Assembly):
    """Armv6-M, which every Cortex-M runs. Most instructions reach r0 to r7 alone, and overwrite an operand."""

    name = "Thumb"
    condition = _LITTLE_ENDIAN_THUMB
    bytes_per_instruction = 2
    taken_branch_cycles = 1
    BYTE_REACH, WORD_REACH = range(32), range(0, 128, 4)

    def cycles(self, instruction: str, previous: str) -> float:
        if instruction.startswith(_MULTIPLE):
            return 1 + _listed_count(instruction)
        return 2 if instruction.startswith(("ldr", "str", "bl ")) else 1

    @staticmethod
    def _is_low(register: str) -> bool:
        return re.fullmatch("r[0-7]", register) is not None

    def set(self, register: str, value: int) -> None:
        if not self._is_low(register):
            self.set(self.spare, value)
            self.emit(f"mov {register}, {self.spare}")
            return
        first, *rest = abs(value).to_bytes(4, "big").lstrip(b"\0") or b"\0"
        steps, shift = [f"movs {register}, #{first}"], 0
        for byte in rest:
            shift += 8
            if byte:
                steps += [f"lsls {register}, {register}, #{shift}", f"adds {register}, #{byte}"]
                shift = 0
        if shift:
            steps.append(f"lsls {register}, {register}, #{shift}")
        if value < 0:
            steps.append(f"rsbs {register}, {register}, #0")
        self.emit(*steps)

    def advance(self, register: str, amount: int) -> None:
        if not self._is_low(register) or abs(amount) > 3 * 255:
            self.set(self.spare, amount)
            self.emit(f"add {register}, {self.spare}")
            return
        operation = "adds" if amount > 0 else "subs"
        for left in range(abs(amount), 0, -255):
            self.emit(f"{operation} {register}, #{min(left, 255)}")

    def repeat_from(self, label: int, counter: str, body_bytes: float) -> None:
        if self._is_low(counter):
            self.emit(f"subs {counter}, #1")
        elif counter.startswith("["):
            self.emit(f"ldr {self.spare}, {counter}", f"subs {self.spare}, #1", f"str {self.spare}, {counter}")
        else:
            self.emit(f"mov {self.spare}, {counter}", f"subs {self.spare}, #1", f"mov {counter}, {self.spare}")
        # A conditional branch reaches back 256 bytes, and a plain one 2 kB.
        if body_bytes < 240:
            self.emit(f"bne {label}b")
        else:
            with self.unless("eq", share=1):
                self.emit(f"{'b' if body_bytes < 2000 else 'bl'} {label}b")

    def frame(self, registers: Sequence[str]) -> tuple[list[str], list[str], int]:
        high = _among(registers, 8, 11)
        carriers = [f"r{4 + at}" for at in range(len(high))]  # push and pop reach no high register
        low = _among([*registers, *carriers], 4, 7)
        entry, leaving = [f"push {listed([*low, 'lr'])}"], [f"pop {listed([*low, 'pc'])}"]
        if high:
            pairs = list(zip(carriers, high, strict=True))
            entry += [*(f"mov {carrier}, {kept}" for carrier, kept in pairs), f"push {listed(carriers)}"]
            leaving[:0] = [f"pop {listed(carriers)}", *(f"mov {kept}, {carrier}" for carrier, kept in pairs)]
        if self.frame_bytes:
            entry.append(f"sub sp, #{self.frame_bytes}")
            leaving.insert(0, f"add sp, #{self.frame_bytes}")
        return entry, leaving, 4 * (len(low) + len(high) + 1)


class Dsp(Assembly):
    """Armv7E-M. SMLAD adds two products of halfwords in one cycle."""

    name = "DSP"
    condition = f"{_LITTLE_ENDIAN_THUMB} && defined(__ARM_FEATURE_DSP)"
    bytes_per_instruction = 3.8
    taken_branch_cycles = 2
    REACH, DOUBLE_WORD_REACH = range(-255, 4096), range(-1020, 1024, 4)

    def cycles(self, instruction: str, previous: str) -> float:
        if instruction.startswith(_MULTIPLE):
            return 1 + _listed_count(instruction)
        if instruction.startswith(("ldrd", "strd")):
            return 3
        if instruction.startswith("ldr"):
            return 1 if previous.startswith("ldr") else 2
        return 1

    def set(self, register: str, value: int) -> None:
        high, low = divmod(value % 2**32, 2**16)
        self.emit(f"movw {register}, #{low}")
        if high:
            self.emit(f"movt {register}, #{high}")

    def advance(self, register: str, amount: int) -> None:
        operation, left = "add" if amount > 0 else "sub", abs(amount)
        while left > 4095:  # a larger constant may have any 8 bits in a row
            shift = left.bit_length() - 8
            self.emit(f"{operation} {register}, {register}, #{left >> shift << shift}")
            left %= 1 << shift
        if left:
            self.emit(f"{operation}w {register}, {register}, #{left}")

    def load_words(self, registers: Sequence[str], pointer: str, *, advances: bool = True) -> None:
        """The registers must be in rising order."""
        if len(registers) > 1:
            self.emit(f"ldm {pointer}{'!' if advances else ''}, {listed(registers)}")
        else:
            self.emit(f"ldr {registers[0]}, [{pointer}]{', #4' if advances else ''}")

    def repeat_from(self, label: int, counter: str, body_bytes: float) -> None:
        if counter.startswith("["):
            self.emit(f"ldr {self.spare}, {counter}", f"subs {self.spare}, #1", f"str {self.spare}, {counter}")
        else:
            self.emit(f"subs {counter}, {counter}, #1")
        self.emit(f"bne {label}b")

    def frame(self, registers: Sequence[str]) -> tuple[list[str], list[str], int]:
        saved = _among(registers, 4, 11)
        entry, leaving, pushed = [], ["bx lr"], 0
        if saved or "lr" in registers:
            saved = saved or ["r4"]  # a list of one has no wide encoding
            entry, leaving = [f"push {listed([*saved, 'lr'])}"], [f"pop {listed([*saved, 'pc'])}"]
            pushed = 4 * len(saved) + 4
        last_vector = max((int(name[1:]) for name in registers if name.startswith("q")), default=0)
        if last_vector >= 4:
            entry.append(f"vpush {{d8-d{2 * last_vector + 1}}}")
            leaving.insert(0, f"vpop {{d8-d{2 * last_vector + 1}}}")
            pushed += 16 * (last_vector - 3)
        if self.frame_bytes:
            entry.append(f"sub sp, #{self.frame_bytes}")
            leaving.insert(0, f"add sp, #{self.frame_bytes}")
        return entry, leaving, pushed


class Helium(Dsp):
    """Armv8.1-M, with eight vector registers of 16 bytes. A load or store that widens or narrows needs r0 to r7."""

    name = "Helium"
    condition = f"{_LITTLE_ENDIAN_THUMB} && defined(__ARM_FEATURE_MVE)"
    bytes_per_instruction = 4
    BYTE_VECTOR_REACH, WORD_VECTOR_REACH = range(-127, 128), range(-508, 512, 4)
    _LOOP_REACH = 4000

    @staticmethod
    def _pipe(instruction: str) -> str | None:
        """None for a scalar instruction."""
        if not re.search(r"\bq\d", instruction):
            return None
        if instruction.startswith(("vld", "vst")):
            return "memory"
        return "multiply" if instruction.startswith(("vmul", "vmla", "vqrdmulh")) else "integer"

    def cycles(self, instruction: str, previous: str) -> float:
        """A vector instruction holds its pipe for two cycles, and one for another pipe can start in the second."""
        if instruction.startswith(("le ", "letp")):
            return 0
        if instruction.startswith(_MULTIPLE):
            return 1 + _listed_count(instruction) // 2
        if instruction.startswith(("vpush", "vpop")):
            return 8
        pipe = self._pipe(instruction)
        if pipe is None:
            return 1
        if re.search(r"\[.*q\d", instruction):  # a gather moves one element a cycle
            return 16
        waits_for_result = previous.startswith(("vmul", "vmlas", "vqrdmulh", "vqmovn", "vqrshrn")) and (
            previous.split()[1].rstrip(",") in instruction
        )
        return 2 if pipe == self._pipe(previous) or waits_for_result else 1

    def repeat_from(self, label: int, counter: str, body_bytes: float) -> None:
        if counter == "lr" and body_bytes < self._LOOP_REACH:
            self.emit(f"le lr, {label}b")
        else:
            super().repeat_from(label, counter, body_bytes)

    @contextmanager
    def over_elements(self, count: int, bits: int) -> Iterator[None]:
        """A loop over whole vectors, in whose last iteration the core switches the spare lanes off."""
        self.set("lr", count)
        self.emit(f"dlstp.{bits} lr, lr")
        label = self.label()
        with self.repeated(-(-count * bits // 128)):
            yield
            self.emit(f"letp lr, {label}b")

    def store_lanes(self, instruction: str, bits: int, count: int) -> None:
        """A vector store of only the first `count` lanes."""
        if count * bits == 128:
            self.emit(instruction)
        else:
            self.set(self.spare, count)
            self.emit(f"vctp.{bits} {self.spare}", "vpst", instruction.replace(".", "t.", 1))


FAMILIES: dict[str, Family] = {"scalar": Thumb, "DSP": Dsp, "MVE": Helium}
