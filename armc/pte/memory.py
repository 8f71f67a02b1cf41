"""Plans a method's tensors into one arena."""

from armc.pte.program import ALIGNMENT, Method, Storage, aligned


def plan(method: Method) -> None:
    """Largest first, each at the lowest offset that is free for its whole life. State lives for ever."""
    end = len(method.instructions)
    uses = [(-1, method.inputs), *enumerate(each.tensors for each in method.instructions), (end, method.outputs)]
    lives: dict[Storage, tuple[int, int, int]] = {}
    for time, tensors in uses:
        for tensor in tensors:
            if tensor.storage.arena is not None:
                first, _, size = lives.get(tensor.storage, (time, time, 0))
                span = (-1, end) if tensor.storage.data is not None else (first, time)
                lives[tensor.storage] = (*span, max(size, aligned(tensor.nbytes)))
    placed: list[tuple[int, int, int, int]] = []
    for storage, (first, last, size) in sorted(lives.items(), key=lambda item: (item[0].data is None, -item[1][2])):
        storage.offset = 0
        for start, stop, _, _ in sorted(each for each in placed if each[2] <= last and first <= each[3]):
            if storage.offset + size <= start:
                break
            storage.offset = max(storage.offset, stop)
        placed.append((storage.offset, storage.offset + size, first, last))
    method.arenas = [0, max((stop for _, stop, _, _ in placed), default=ALIGNMENT)]
