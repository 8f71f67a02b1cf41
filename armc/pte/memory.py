"""Plans tensors into arenas."""

from collections.abc import Sequence

from armc.pte.program import ALIGNMENT, SHARED_ARENA, Method, Storage, aligned


def plan_program(methods: Sequence[Method]) -> None:
    """With several methods, each state has one place for them all, in an arena of its own."""
    offsets: dict[str, int] = {}
    size = 0
    for tensor in (tensor for method in methods for tensor in method.state if len(methods) > 1):
        if tensor.name in offsets:
            tensor.storage.data = None  # or a runtime that loads this method late would wipe what the others wrote
        else:
            offsets[tensor.name], size = size, size + aligned(tensor.nbytes)
        tensor.storage.arena, tensor.storage.offset = SHARED_ARENA, offsets[tensor.name]
    for method in methods:
        plan(method)
        method.arenas += [size] * bool(offsets)


def _lives(method: Method) -> dict[Storage, tuple[int, int, int]]:
    """The first and last instruction that need each storage, and its size. State lives for ever."""
    end, kept = len(method.instructions), {tensor.storage for tensor in method.state}
    uses = [(-1, method.inputs), *enumerate(each.tensors for each in method.instructions), (end, method.outputs)]
    lives: dict[Storage, tuple[int, int, int]] = {}
    for time, tensors in [(-1, method.state), *uses]:
        for tensor in tensors:
            if tensor.storage.arena not in (None, SHARED_ARENA):
                first, _, size = lives.get(tensor.storage, (time, time, 0))
                lives[tensor.storage] = (
                    first,
                    end if tensor.storage in kept else time,
                    max(size, aligned(tensor.nbytes)),
                )
    for time, each in enumerate(method.instructions):
        if (top := each.destination) is not None and top <= time:  # the next trip of a loop reads it again
            lives |= {key: (a, max(b, time), size) for key, (a, b, size) in lives.items() if a < top <= b}
    return lives


def plan(method: Method) -> None:
    """Largest first, each at the lowest offset that is free for its whole life."""
    lives = _lives(method)
    placed: list[tuple[int, int, int, int]] = []
    for storage, (first, last, size) in sorted(lives.items(), key=lambda item: (item[0].data is None, -item[1][2])):
        storage.offset = 0
        for start, stop, _, _ in sorted(each for each in placed if each[2] <= last and first <= each[3]):
            if storage.offset + size <= start:
                break
            storage.offset = max(storage.offset, stop)
        placed.append((storage.offset, storage.offset + size, first, last))
    method.arenas = [0, max((stop for _, stop, _, _ in placed), default=ALIGNMENT)]
