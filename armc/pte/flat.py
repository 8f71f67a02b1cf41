"""FlatBuffers by field number: a writer for nested values, and a reader that trusts nothing."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers

_SCALARS = {"b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "q": "Int64", "Q": "Uint64", "d": "Float64"}


@dataclass(frozen=True)
class Number:
    format: str
    value: float


@dataclass(frozen=True)
class Numbers:
    format: str
    values: Sequence[float]


@dataclass(frozen=True)
class Blob:
    data: bytes | memoryview
    alignment: int = 16


def build(root: tuple[Any, ...], identifier: bytes, size_hint: int = 0) -> bytes:
    """A tuple is a table with its fields in order, None an absent field, and a list a vector of tables."""
    builder = flatbuffers.Builder(size_hint + 2**16)

    def write(value: Any) -> int:
        if isinstance(value, str):
            return int(builder.CreateString(value))
        if isinstance(value, (Blob, Numbers)):
            if isinstance(value, Blob):
                data, count, alignment = bytes(value.data), len(value.data), value.alignment
            else:
                count, alignment = len(value.values), struct.calcsize(value.format)
                data = struct.pack(f"<{count}{value.format}", *value.values)
            builder.StartVector(1, len(data), alignment)
            builder.head -= len(data)
            builder.Bytes[builder.head : builder.head + len(data)] = data
            builder.vectorNumElems = count
            return int(builder.EndVector())
        children = [each if each is None or isinstance(each, Number) else write(each) for each in value]
        if isinstance(value, list):
            builder.StartVector(4, len(children), 4)
            for child in reversed(children):
                builder.PrependUOffsetTRelative(child)
            return int(builder.EndVector())
        builder.StartObject(len(children))
        for slot, child in enumerate(children):
            if isinstance(child, Number):
                getattr(builder, f"Prepend{_SCALARS[child.format]}Slot")(slot, child.value, 0)
            elif child is not None:
                builder.PrependUOffsetTRelativeSlot(slot, child, 0)
        return int(builder.EndObject())

    builder.Finish(write(root), file_identifier=identifier)
    return bytes(builder.Output())


def size_of(root: tuple[Any, ...]) -> int:
    """The length of what `build` would give. Like the builder, it counts from the end of the buffer backwards."""
    size, largest_alignment = 0, 4
    vtables: set[tuple[int, ...]] = set()

    def prepend(count: int, alignment: int) -> None:
        nonlocal size, largest_alignment
        size += count + -(size + count) % alignment
        largest_alignment = max(largest_alignment, alignment)

    def vector(count: int, alignment: int) -> None:
        prepend(count, max(alignment, 4))
        prepend(4, 4)

    def visit(value: Any) -> None:
        if isinstance(value, str):
            return vector(len(value.encode()) + 1, 4)
        if isinstance(value, Blob):
            return vector(len(value.data), value.alignment)
        if isinstance(value, Numbers):
            return vector(len(value.values) * struct.calcsize(value.format), struct.calcsize(value.format))
        for child in value:
            if child is not None and not isinstance(child, Number):
                visit(child)
        if isinstance(value, list):
            return vector(4 * len(value), 4)
        return table(value)

    def table(fields: tuple[Any, ...]) -> None:
        places = {}
        for slot, field in enumerate(fields):
            is_absent = field is None or (isinstance(field, Number) and field.value == 0)
            if not is_absent:
                width = struct.calcsize(field.format) if isinstance(field, Number) else 4
                prepend(width, width)
                places[slot] = size
        prepend(4, 4)
        vtable = tuple(size - places.get(slot, size) for slot in range(max(places, default=-1) + 1))
        if vtable not in vtables:  # equal ones are shared
            vtables.add(vtable)
            prepend(2 * (len(vtable) + 2), 2)

    visit(root)
    prepend(8, largest_alignment)
    return size


class Damaged(Exception):
    pass


class Buffer:
    """Offsets may point many times at the same bytes, so the work of reading is bounded too."""

    def __init__(self, data: memoryview, max_reads: int) -> None:
        self.data, self.reads_left = data, max_reads

    def spend(self, reads: int) -> None:
        self.reads_left -= reads
        if self.reads_left < 0:
            raise Damaged("it describes more than a file of its size can hold")

    def span(self, at: int, size: int) -> memoryview:
        if at < 0 or at + size > len(self.data):
            raise Damaged(f"it points to byte {at + size:,}, and has {len(self.data):,}")
        return self.data[at : at + size]

    def unpack(self, format: str, at: int, count: int = 1) -> tuple[Any, ...]:
        self.spend(count)
        return struct.unpack(f"<{count}{format}", self.span(at, count * struct.calcsize(format)))

    def follow(self, at: int) -> int:
        return at + int(self.unpack("I", at)[0])


class Table:
    def __init__(self, buffer: Buffer, at: int) -> None:
        self.buffer, self.at = buffer, at
        vtable = at - buffer.unpack("i", at)[0]
        self.slots = buffer.unpack("H", vtable + 4, min(max(buffer.unpack("H", vtable)[0] - 4, 0) // 2, 16))

    def _field(self, slot: int) -> int | None:
        return self.at + self.slots[slot] if slot < len(self.slots) and self.slots[slot] else None

    def _vector(self, slot: int) -> tuple[int, int]:
        at = self._field(slot)
        if at is None:
            return 0, 0
        start = self.buffer.follow(at)
        return start + 4, self.buffer.unpack("I", start)[0]

    def number(self, slot: int, format: str) -> Any:
        at = self._field(slot)
        return 0 if at is None else self.buffer.unpack(format, at)[0]

    def numbers(self, slot: int, format: str) -> tuple[Any, ...]:
        return self.buffer.unpack(format, *self._vector(slot))

    def blob(self, slot: int) -> memoryview:
        return self.buffer.span(*self._vector(slot))

    def text(self, slot: int) -> str:
        blob = self.blob(slot)
        self.buffer.spend(len(blob))
        return bytes(blob).decode(errors="replace")

    def optional(self, slot: int) -> "Table | None":
        at = self._field(slot)
        return None if at is None else Table(self.buffer, self.buffer.follow(at))

    def table(self, slot: int) -> "Table":
        table = self.optional(slot)
        if table is None:
            raise Damaged("a table that it needs is missing")
        return table

    def tables(self, slot: int) -> list["Table"]:
        start, _ = self._vector(slot)
        return [Table(self.buffer, start + 4 * n + offset) for n, offset in enumerate(self.numbers(slot, "I"))]
