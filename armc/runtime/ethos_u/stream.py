"""Decodes a driver payload into operations, each with the registers as they stand when it starts."""

import functools
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from armc.core.errors import ArmcError
from armc.runtime.ethos_u import registers
from armc.runtime.ethos_u.registers import PAYLOAD, Register

_CONFIGURE, _COMMANDS, _FILLER = 1, 2, 5  # the driver's actions
_SIZES = {"U55": (32, 64, 128, 256), "U65": (256, 512), "U85": (128, 256, 512, 1024, 2048)}
_WAITS = ("OP_DMA_WAIT", "OP_KERNEL_WAIT")
_NO_WORK = ("OP_IRQ", "OP_PMU_MASK", "OP_SCALAR")  # the last is a register, despite its name


class StreamFault(ArmcError):
    """The stream is damaged, breaks a rule of the hardware, or needs what this interpreter lacks."""


def unimplemented(what: str) -> StreamFault:
    return StreamFault(f"it uses {what}, which armc does not execute")


@dataclass(frozen=True)
class Hardware:
    family: str
    macs: int
    internal_bytes: int  # of the memory whose last 2 KiB hold the lookup tables

    @property
    def is_u85(self) -> bool:
        return self.family == "U85"

    @property
    def registers(self) -> Mapping[str, Register]:
        return registers.U85 if self.is_u85 else registers.U55

    @property
    def shares_table_memory(self) -> bool:
        """The two smallest keep no room for tables, so an operation that uses none may overwrite them."""
        return self.macs <= 64

    @property
    def weight_streams(self) -> int:
        return min(max(self.macs // 256, 1), 4)


@dataclass(frozen=True)
class Operation:
    name: str
    hardware: Hardware
    values: Mapping[int, int]  # by register code
    waits: Mapping[str, int]  # the waits since the last operation, and how many operations each leaves running

    def __getitem__(self, key: str) -> Any:
        """`REGISTER` for a plain number or an address, or `REGISTER.field`. What a family lacks reads as zero."""
        code, field = _locate(self.hardware.is_u85, key)
        value = self.values.get(code, 0)
        if not field:
            return value >> 16 | (value & 0xFF) << 32 if code & PAYLOAD else value
        value = value >> field.first & ~(-1 << field.bits)
        if field.names and value not in field.names:
            raise StreamFault(f"{key} has the unknown value {value}")
        return field.names[value] if field.names else value

    def one_of(self, key: str, implemented: Collection[str]) -> Any:
        value = self[key]
        if value and value not in implemented:
            raise unimplemented(f"{key} = {value}")
        return value

    def sizes(self, *names: str) -> tuple[int, ...]:
        return tuple(self[f"{name}_M1"] + 1 for name in names)


@functools.cache
def _locate(is_u85: bool, key: str) -> tuple[int, registers.Field | None]:
    name, _, field = key.partition(".")
    own, other = (registers.U85, registers.U55) if is_u85 else (registers.U55, registers.U85)
    if name in own and (not field or field in own[name].fields):
        return own[name].code, own[name].fields.get(field)
    assert not field or field in other[name].fields, key
    return 0, registers.Field(0, 0)


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def decode(payload: bytes | memoryview) -> tuple[Hardware, list[Operation]]:
    if bytes(payload[:4]) != b"COP1":
        raise unimplemented("the COP2 wrapper") if bytes(payload[:4]) == b"COP2" else StreamFault("it lacks COP1")
    words, at, hardware = struct.unpack_from(f"<{len(payload) // 4}I", payload), 1, None
    while at < len(words):
        action = words[at] & 0xFF
        if action == _CONFIGURE and at + 2 < len(words):
            hardware, at = _hardware(words[at + 1]), at + 3
        elif action == _FILLER:
            at += 1
        elif action == _COMMANDS and hardware:
            count = words[at] >> 16 | (words[at] >> 8 & 0xFF) << 16
            return hardware, list(_operations(hardware, iter(words[at + 1 : at + 1 + count])))
        else:
            raise StreamFault(f"its driver action {action} is unknown or out of place")
    raise StreamFault("it has no commands")


def _hardware(configuration: int) -> Hardware:
    family, macs = dict(enumerate(_SIZES)).get(configuration >> 28, ""), 2 ** (configuration & 0xF)
    if macs not in _SIZES.get(family, ()):
        raise StreamFault(f"its configuration {configuration:#x} names no Ethos-U")
    shared_ram = (configuration >> 8 & 0xFF) * 1024 // max(macs // 256, 1)  # of one core
    return Hardware(family, macs, 2048 if family == "U85" else shared_ram)


def _operations(hardware: Hardware, words: Iterator[int]) -> Iterator[Operation]:
    names = {register.code: name for name, register in hardware.registers.items()}
    values: dict[int, int] = {}
    waits: dict[str, int] = {}
    for word in words:
        code, parameter = word & 0xFFFF, word >> 16
        if code not in names:
            raise StreamFault(f"it has the unknown command {code:#06x}")
        values[code] = parameter | (next(words, 0) << 16 if code & PAYLOAD else 0)
        name = names[code]
        if name == "OP_STOP":
            return
        if name in _WAITS:
            running = parameter & 0xF
            waits[name] = min(running, waits.get(name, running))
        elif name.startswith("OP_") and name not in _NO_WORK:
            yield Operation(name, hardware, dict(values), waits)
            waits = {}
    raise StreamFault("it ends with no STOP")
