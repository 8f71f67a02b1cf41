"""The blob that ExecuTorch's Ethos-U delegate loads: a run of named blocks, each padded to 16 bytes."""

import struct
from collections.abc import Sequence

from armc.pte.flat import Damaged
from armc.schedule import aligned

_HEADER, _PORT = struct.Struct("<16sI12x"), struct.Struct("<9I")
_MAX_BLOCKS = 64

Port = Sequence[int]  # six sizes, the element size, the offset into scratch, the region


def pack(commands: bytes, weights: bytes, scratch: int, inputs: Sequence[Port], outputs: Sequence[Port]) -> bytes:
    def listed(rows: Sequence[Port]) -> bytes:
        return struct.pack("<i", len(rows)) + b"".join(_PORT.pack(*row) for row in rows)

    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": commands,
        b"weight_data": weights or b"\0",  # as the `vela` command writes no weights
        b"scratch_size": struct.pack("<I", scratch),
        b"inputs": listed(inputs),
        b"outputs": listed(outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(
        _HEADER.pack(name, len(data)) + data.ljust(aligned(len(data)), b"\0") for name, data in blocks.items()
    )


def unpack(blob: bytes | memoryview) -> dict[str, memoryview]:
    blocks: dict[str, memoryview] = {}
    at, view = 0, memoryview(blob)
    for _ in range(_MAX_BLOCKS):
        if at + _HEADER.size > len(view):
            break
        name, size = _HEADER.unpack_from(view, at)
        at += _HEADER.size
        blocks[name.rstrip(b"\0").decode(errors="replace")] = view[at : at + size]
        at += aligned(size)
    names = list(blocks)
    if at != len(view) or names[:1] != ["vela_bin_stream"] or names[-1] != "vela_end_stream":
        raise Damaged("an Ethos-U delegate's blocks do not add up")
    if len(blocks.get("scratch_size", b"")) < 4:
        raise Damaged("an Ethos-U delegate does not give its scratch size")
    return blocks


def ports(blocks: dict[str, memoryview], side: str) -> list[Port]:
    """`side` is "inputs" or "outputs"."""
    block = blocks.get(side, b"")
    count = int.from_bytes(block[:4], "little")
    if len(block) != 4 + count * _PORT.size:
        raise Damaged(f"an Ethos-U delegate's list of {side} does not add up")
    return list(_PORT.iter_unpack(block[4:]))


def scratch_size(blob: bytes | memoryview) -> int:
    return int.from_bytes(unpack(blob)["scratch_size"][:4], "little")
