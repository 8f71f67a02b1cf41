"""A large state that starts blank, as a cache does, stores only one piece of its initial value.

ExecuTorch cannot fill a buffer, but it loads each tensor of a method that has data. So nameless tensors of bytes lie
side by side over the state, and all of them have the same data.
"""

from collections.abc import Callable, Sequence

from armc.schedule import Storage, Tensor, aligned

_SMALLEST_PIECE = 2048
_MOST_PIECES = 16  # since the runtime keeps about a hundred bytes of SRAM for each


def pieces_of(state: Tensor) -> list[Tensor]:
    """No piece, unless its initial value is one piece over and over."""
    storage, data = state.storage, bytes(state.storage.data or b"")
    size = max(aligned(-(-len(data) // _MOST_PIECES)), _SMALLEST_PIECE)
    if not state.name or len(data) < 2 * size or data[size:] != data[:-size]:
        return []
    return [
        Tensor("uint8", (min(size, len(data) - start),), Storage(data[:size], storage.arena, storage.offset + start))
        for start in range(0, len(data), size)
    ]


def joined(planned: Sequence[Tensor], spend: Callable[[int], None]) -> list[Tensor]:
    """A method's tensors without the pieces, whose states have their initial values again. `spend` is told the work."""
    by_address = {(x.storage.arena, x.storage.offset): x for x in planned if x.storage.data and not x.name}
    used: set[Tensor] = set()
    for state in (x for x in planned if x.name and x.storage.data is None):
        pieces, size = list[Tensor](), 0
        while size < state.nbytes and len(pieces) < _MOST_PIECES:
            piece = by_address.get((state.storage.arena, state.storage.offset + size))
            if not piece:
                break
            pieces.append(piece)
            size += piece.nbytes
        if pieces and size == state.nbytes:
            spend(size // 1024)
            state.storage.data = b"".join(piece.storage.data or b"" for piece in pieces)
            used.update(pieces)
    return [x for x in planned if x not in used]
