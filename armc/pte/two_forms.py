"""A program whose C calls kernels that ExecuTorch lacks has two schedules for each method.

The .pte's own methods run those layers in float. The C's schedules are a second .pte, which a constant method holds.
The weights that both have are cut out of the second, so they are stored once:

    the number of cuts; for each, its offset and the SHA-256 of its bytes; what is left of the file
"""

import hashlib
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from armc.pte.flat import Damaged
from armc.schedule import Schedule
from armc.schedule.tensors import tensors_in

METHOD = "armc_c_form"
_COUNT, _CUT = struct.Struct("<I"), struct.Struct("<I32s")
_LEAST_CUT = 256  # bytes


def as_stored(schedules: Sequence[Schedule], file_of: Callable[[list[Schedule]], bytes]) -> list[Schedule]:
    stored, of_the_c, shared = _forms(schedules)
    if of_the_c:
        stored.append(Schedule.constant(METHOD, _without(file_of(of_the_c), shared)))
    return stored


def as_sized(schedules: Sequence[Schedule], size_of: Callable[[list[Schedule]], int]) -> list[Schedule]:
    """As `as_stored`, with zeros for the second file."""
    stored, of_the_c, shared = _forms(schedules)
    if of_the_c:
        saved = sum(len(data) - _CUT.size for data in shared)
        stored.append(Schedule.constant(METHOD, bytes(_COUNT.size + size_of(of_the_c) - saved)))
    return stored


def _forms(schedules: Sequence[Schedule]) -> tuple[list[Schedule], list[Schedule], list[bytes]]:
    """The .pte's schedules, the C's, and the weights that both have."""
    stored = [schedule.in_pte or schedule for schedule in schedules]
    of_the_c = [replace(schedule, in_pte=None) for schedule in schedules if schedule.in_pte]
    shared = _weights(of_the_c) & _weights(stored) if of_the_c else set()
    return stored, of_the_c, sorted(shared, key=lambda data: (-len(data), data))  # a short one may lie in a long one


def _weights(schedules: Sequence[Schedule]) -> set[bytes]:
    storages = (tensor.storage for schedule in schedules if schedule.steps for tensor in schedule.tensors)
    return {bytes(each.data) for each in storages if each.data and len(each.data) >= _LEAST_CUT and each.arena is None}


def _without(file: bytes, shared: Sequence[bytes]) -> bytes:
    cuts = []
    for data in shared:
        offset = file.find(data)
        if offset >= 0:
            file = file[:offset] + file[offset + len(data) :]
            cuts.append(_CUT.pack(offset, hashlib.sha256(data).digest()))
    return b"".join((_COUNT.pack(len(cuts)), *cuts, file))


def _restored(content: bytes, stored: Sequence[Schedule]) -> bytes:
    weights = {hashlib.sha256(data).digest(): data for data in _weights(stored)}
    start = _COUNT.size + _CUT.size * int.from_bytes(content[: _COUNT.size], "little")
    if start > len(content):
        raise Damaged("its form for C is cut short")
    file = bytearray(content[start:])
    for offset, digest in reversed(list(_CUT.iter_unpack(content[_COUNT.size : start]))):
        if digest not in weights:
            raise Damaged("its weights are not those that its form for C was written with")
        file[offset:offset] = weights.pop(digest)
    return bytes(file)


def with_c_form_first(stored: Sequence[Schedule], schedules_of: Callable[[bytes], list[Schedule]]) -> list[Schedule]:
    of_the_c = {}
    for schedule in stored:
        if schedule.name == METHOD:
            second = schedules_of(_restored(schedule.constant_bytes, stored))
            of_the_c = {each.name: each for each in second if not each.is_constant}
    schedules = []
    for schedule in stored:
        twin = of_the_c.get(schedule.name)
        if twin and _edges(twin) != _edges(schedule):
            raise Damaged("its form for C takes or gives other tensors than the program does")
        if schedule.name != METHOD:
            schedules.append(replace(twin, in_pte=schedule) if twin else schedule)
    return schedules


def _edges(schedule: Schedule) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors_in([*schedule.inputs, *schedule.outputs])]
