"""Tensors that hold some of a node's frames, and the slices and joins that get others from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from armc.ir.graph import Node, Shape
from armc.ops.movement import Concat, Slice


@dataclass(frozen=True)
class Piece:
    tensor: Node
    axis: int
    frames: Sequence[int | None]  # which frame each place along the axis holds. None is junk.


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def sliced(tensor: Node, axis: int, places: range) -> Node:
    if places == range(tensor.shape[axis]):
        return tensor
    return Slice(axis, places.start, len(places), places.step if len(places) > 1 else 1).on(tensor)


def joined(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Concat(axis).on(*parts)


def gathered(pieces: Sequence[Piece], frames: Sequence[int]) -> Node:
    """These frames, from as few slices of the pieces as it can. Of two that serve alike, the earlier is taken."""
    places = [{frame: place for place, frame in enumerate(piece.frames)} for piece in pieces]
    parts, done = [], 0
    while done < len(frames):
        runs = [_run(own, frames[done:]) for own in places]
        longest = max(range(len(pieces)), key=lambda at: len(runs[at]))
        assert runs[longest], f"no piece holds frame {frames[done]}"
        parts.append(sliced(pieces[longest].tensor, pieces[longest].axis, runs[longest]))
        done += len(runs[longest])
    return joined(parts, pieces[0].axis)


def _run(places: dict[int | None, int], frames: Sequence[int]) -> range:
    """The places of as many of the first frames as one slice can take."""
    if frames[0] not in places:
        return range(0)
    start = places[frames[0]]
    step = 1
    first = [places[frame] for frame in frames[:3] if frame in places]
    if len(first) == 3 and first[1] - first[0] == first[2] - first[1] > 0 and frames[1] > frames[0] + 1:
        step = first[1] - first[0]
    count = 1
    while count < len(frames) and places.get(frames[count]) == start + count * step:
        count += 1
    return range(start, start + count * step, step)
