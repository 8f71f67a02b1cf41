"""The record: what the report needs and the program does not show, as compressed JSON in a constant method."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from armc.core.errors import ArmcError
from armc.facts import typed
from armc.facts.board import OnBoard
from armc.facts.report import Facts, System
from armc.facts.trades import Traded
from armc.pte.flat import Damaged
from armc.schedule import Schedule, Tensor

METHOD = "armc_record"
VERSION = 1
MAX_BYTES = 16 * 2**20  # once unpacked


@dataclass
class Record:
    version: int
    target: str
    precision: str
    core_family: str | None
    system: System | None
    versions: dict[str, str]
    methods: list[Facts]
    warnings: list[str]
    traded: Traded | None = None
    board: OnBoard | None = None


def encode(record: Record) -> bytes:
    text = typed.dumps(record).encode()
    if len(text) > MAX_BYTES:
        raise ArmcError(
            f"the report's record would be {len(text):,} bytes, over the limit of {MAX_BYTES:,}: use --strip"
        )
    return zlib.compress(text, 9)


def hash_of_weights(method: Schedule) -> str | None:
    """Of each tensor that has bytes in the file. Their order and their sharing do not count."""
    stored = (memoryview(x.storage.data)[: x.nbytes] for x in method.tensors if x.storage.data and x.nbytes)
    hashes = sorted({hashlib.sha256(data).digest() for data in stored})
    return hashlib.sha256(b"".join(hashes)).hexdigest() if hashes else None


def stored_in(methods: Sequence[Schedule]) -> bytes | None:
    for method in methods:
        if method.name == METHOD:
            tensor = method.outputs[0] if len(method.outputs) == 1 else None
            if not isinstance(tensor, Tensor) or not tensor.storage.data:
                raise Damaged("its record is missing from the method that should return it")
            return bytes(tensor.storage.data)
    return None


def decode(data: bytes) -> Record:
    try:
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(data, MAX_BYTES)
        if not unpacker.eof:
            raise ValueError(f"it is cut short, or over the limit of {MAX_BYTES:,} bytes")
        content = json.loads(text)
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ArmcError(
                f"a later armc wrote this file: its record is version {version}, and this one reads {VERSION}"
            )
        return typed.load(Record, content)
    except (zlib.error, ValueError, RecursionError) as error:
        raise Damaged(f"its record cannot be read ({error})") from error
