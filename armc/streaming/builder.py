"""Builds the graph of one call. A pass from the outputs finds the frames that each node is asked for, and a pass from
the inputs computes those that are new and takes the others from state."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from armc.core.dag import Graph, ordered
from armc.ir.graph import Input, Node, Scaling, constant, node_of, tensor_of
from armc.ops.tracing import Tracer
from armc.ops.whole_recurrent import Recurrent
from armc.streaming.frames import Piece, gathered, joined, resized, sliced
from armc.streaming.history import Ring, StreamState, ring_pays
from armc.streaming.rules import FrameByFrame, Recurring, Want
from armc.streaming.timelines import Timelines
from armc.streaming.work import Work, divide_work


def _share_scale(tensors: Sequence[Node]) -> None:
    """Frames are then rounded once, when they are computed, however they are kept and joined."""
    makers = []
    for tensor in (tensor for tensor in tensors if tensor.is_float):
        while tensor.op.scaling in (Scaling.PICK, Scaling.BLEND):
            tensor = tensor.inputs[0]
        makers.append(tensor)
    tie = next((maker.tie for maker in makers if maker.tie), object())
    for maker in makers:
        maker.tie = maker.tie or tie


class Builder:
    """For one reading of the graph: within a window, or on a recording."""

    def __init__(
        self, graph: Graph[Node], timelines: Timelines, new_frames: dict[Node, Node], state: StreamState, tracer: Tracer
    ) -> None:
        """`new_frames` gives the call's input for each streamed input of the graph."""
        self.graph, self.timelines, self.new_frames = graph, timelines, new_frames
        self.state, self.tracer = state, tracer
        self.recomputed: dict[Node, tuple[str, float]] = {}  # why, and which share of its frames
        self._asked: dict[Node, set[int]] = {}
        self._work: dict[Node, Work] = {}
        self._padded: set[Node] = set()  # on a recording: their frames before the start are read, as zeros
        self._pieces: dict[Node, list[Piece]] = {}  # what is computed, then any state, then what was gathered
        self._rings: dict[Node, Ring] = {}
        self._started: dict[int, list[Piece]] = {}
        self._placed: set[Node] = set(graph.nodes())

    def build(self, results: Sequence[Want]) -> list[Node]:
        for want in results:
            self._ask(want)
        for node in reversed(self.graph.nodes()):
            if node in self._asked:
                self._work[node] = divide_work(node, self._asked[node], self.timelines)
                for want in self._wants(node):
                    self._ask(want)
        for node in (node for node in self.graph.nodes() if node in self._work):
            self._compute(node)
        outputs = [self._attributed(self._fetch(want), want.node) for want in results]
        for node, work in self._work.items():
            if work.kept:
                self._write_history(node, work.kept)
                _share_scale([piece.tensor for piece in self._pieces[node]])
        return outputs

    def _step(self, node: Node) -> int:
        return int(self.timelines.of[node].step)

    def _ask(self, want: Want) -> None:
        if not self.timelines.is_reached(want.node):
            return
        asked, timeline = self._asked.setdefault(want.node, set()), self.timelines.of.get(want.node)
        if timeline:
            asked.update(want.frames if want.axis == timeline.axis else range(want.node.shape[timeline.axis]))

    def _wants(self, node: Node) -> list[Want]:
        rule = self.timelines.rules.get(node)
        if not rule:
            return [Want(x) for x in node.inputs]
        if not self.timelines.has_ends and rule.reach.of(range(1)).start < 0:
            self._padded.update(rule.along)
        wants = rule.wants(self._work[node].computed, has_ends=self.timelines.has_ends)
        if isinstance(rule, FrameByFrame):
            for place, want in enumerate(wants):
                if not self.timelines.is_reached(want.node):  # such as a constant that varies along time
                    wants[place] = want._replace(frames=rule.repeated(want.frames))
        return wants

    def _compute(self, node: Node) -> None:
        work, rule = self._work[node], self.timelines.rules.get(node)
        if node in self.new_frames:
            piece = Piece(self.new_frames[node], self.timelines.of[node].axis, work.computed[0])
        elif isinstance(rule, Recurring):
            piece = self._recur(node, rule, work.computed[0])
        elif rule:
            piece = self._beside_junk(node) or rule.compute(
                work.computed, list(map(self._fetch, self._wants(node))), has_ends=self.timelines.has_ends
            )
        else:
            whole = Node(node.op, list(map(self._fetch, self._wants(node))), node.example)
            piece = Piece(whole, 0, range(node.shape[0] if node.rank else 0))
        piece.tensor.succeed(node)
        if node in self._padded and work.computed[0].start < 0:
            piece = Piece(self._zero_before_start(piece, self._step(node)), piece.axis, piece.frames)
        self._attributed(piece.tensor, node)
        self._pieces[node] = [piece]
        if work.kept:
            self._pieces[node].append(self._read_history(node, piece.axis, work.kept))
        if node in self.timelines.reasons:
            self.recomputed[node] = self.timelines.reasons[node], 1.0
        elif self.timelines.has_ends and work.count > self._step(node):
            share = work.count / node.shape[piece.axis]
            self.recomputed[node] = self.timelines.of[node].why_unsteady, share

    def _beside_junk(self, node: Node) -> Piece | None:
        """An activation runs on a layer's junk too, or else a slice would part the two.

        On an NPU so does the next layer, for which a few more frames cost less than a copy without them.
        """
        rule = self.timelines.rules[node]
        if not isinstance(rule, FrameByFrame) or rule.own_constants or len(rule.along) > 1:
            return None
        if node.op.products(node) and not self.tracer.target.npu:
            return None
        (source,) = rule.along
        piece = self._pieces[source][0]
        if None not in piece.frames or self._work[source].computed != self._work[node].computed:
            return None
        operands = [piece.tensor if x is source else self._fetch(Want(x)) for x in node.inputs]
        return Piece(rule.op_for(piece.frames).on(*operands), rule.axis, piece.frames)

    def _fetch(self, want: Want) -> Node:
        node, timeline = want.node, self.timelines.of.get(want.node)
        if timeline and want.axis == timeline.axis:
            return self._gather(node, want.frames)
        if timeline:
            whole = self._gather(node, range(node.shape[timeline.axis]))
        else:
            whole = self._pieces[node][0].tensor if node in self._pieces else node
        if want.axis is None:
            return whole
        if whole.is_constant:
            return constant(whole.example.index_select(want.axis, torch.tensor(want.frames)))
        return gathered([Piece(whole, want.axis, range(node.shape[want.axis]))], want.frames)

    def _gather(self, node: Node, frames: Sequence[int]) -> Node:
        pieces = self._pieces[node]
        for piece in pieces:
            if list(piece.frames) == list(frames):
                return piece.tensor
        tensor = gathered(pieces, frames)
        if len(set(frames)) == len(frames):
            pieces.append(Piece(tensor, pieces[0].axis, frames))
        return tensor

    def _read_history(self, node: Node, axis: int, kept: range) -> Piece:
        name, initial = self._name_for(node), self._first_history(node, axis, kept)
        read, step = sorted(frame for frame in self._asked[node] if frame in kept), self._step(node)
        has_rows = math.prod(node.shape[:axis]) == 1 and node.is_float
        if has_rows and ring_pays(self.tracer.target, initial.numel() // len(kept), len(kept), len(read), step):
            self._rings[node] = Ring(self.state, name, Piece(constant(initial), axis, kept), read, step)
            return self._rings[node].piece
        return Piece(self.state.new(f"{name}.past", initial), axis, kept)

    def _write_history(self, node: Node, kept: range) -> None:
        step = self._step(node)
        if node in self._rings:
            for write in self._rings[node].write(self._gather(node, range(kept.stop, kept.stop + step))):
                self._attributed(write, self._reader_of(node))
            return
        write = self._gather(node, range(kept.start + step, kept.stop + step))
        self.state.writes[self._pieces[node][1].tensor] = self._attributed(write, self._reader_of(node))

    def _first_history(self, node: Node, axis: int, kept: range) -> Tensor:
        """Zeros, except on a recording for the first frames, if they come from padding alone and so are constants."""
        history = torch.zeros(resized(node.shape, axis, len(kept)), dtype=node.dtype)
        constants = range(max(kept.start, 0), min(kept.stop, node.shape[axis]))
        if constants and not self.timelines.has_ends and not self.timelines.of[node].starts_on_zeros:
            values = node.example.narrow(axis, constants.start, len(constants))
            history.narrow(axis, constants.start - kept.start, len(constants)).copy_(values)
        return history

    def _recur(self, node: Node, rule: Recurring, frames: range) -> Piece:
        """While the frames lie before the recording's start, the state is put back to its first value."""
        assert isinstance(node.op, Recurrent)
        layer, firsts = node.op.layer, node.inputs[1:]
        sequence = self._fetch(self._wants(node)[0])
        reads = []
        for part, first in zip(("hidden", "cell"), firsts, strict=False):
            reads.append(self.state.new(f"{self._name_for(node)}.{part}", first.example))
        step = len(frames)
        # The recording may start in the middle of some call's frames. The layer then runs on each side in turn.
        early = -frames.start % step or step
        state, outputs = reads, []
        for places in filter(None, (range(early), range(early, step))):
            operands = [sliced(sequence, rule.axis, places), *state]
            output, *state = (Recurrent(layer, result).on(*operands) for result in range(len(operands)))
            outputs.append(output)
            if frames.start < 0 and places.start == 0:
                started = self._has_started([frames[early - 1]], step)
                state = [self._unless_started(started, first, new) for first, new in zip(firsts, state, strict=True)]
        for read, write in zip(reads, state, strict=True):
            self.state.writes[read] = self._attributed(write, node)
        return Piece(joined(outputs, rule.axis), rule.axis, frames)

    def _unless_started(self, started: Node, first: Node, new: Node) -> Node:
        with self.tracer.tracing():
            state = tensor_of(new) * tensor_of(started)
            if first.example.any():
                state = state + first.example * (1 - tensor_of(started))
            return node_of(state)

    def _zero_before_start(self, piece: Piece, step: int) -> Node:
        started = self._has_started([frame for frame in piece.frames if frame is not None], step)
        shape = [-1 if axis == piece.axis else 1 for axis in range(piece.tensor.rank)]
        with self.tracer.tracing():
            return node_of(tensor_of(piece.tensor) * tensor_of(started).reshape(shape).to(piece.tensor.dtype))

    def _has_started(self, frames: Sequence[int], step: int) -> Node:
        """1 for each of these frames that lies in the recording, and 0 for those before it.

        It is read from the history of a stream of ones, which all the tensors with this step share.
        """
        if step not in self._started:
            alike = (node for node in self._work if node in self.timelines.of and self._step(node) == step)
            kept = range(min(self._work[node].computed[0].start for node in alike), 0)
            past = self.state.new("started", torch.zeros(len(kept)))
            pieces = [Piece(past, 0, kept), Piece(constant(torch.ones(step)), 0, range(step))]
            self.state.writes[past] = gathered(pieces, range(kept.start + step, step))
            self._started[step] = pieces
        return gathered(self._started[step], [min(frame, step - 1) for frame in frames])

    def _reader_of(self, node: Node) -> Node:
        """The first layer that reads it."""
        return next((reader for reader in node.readers if reader.origins), node)

    def _name_for(self, node: Node) -> str:
        if isinstance(node.op, Input):
            return node.op.name
        owner = node if isinstance(node.op, Recurrent) else self._reader_of(node)
        return next((origin.module or origin.operator for origin in owner.origins), "frames")

    def _attributed(self, made: Node, node: Node) -> Node:
        """Whatever is new in `made` does the work of `node`."""
        for each in ordered([made], self._placed):
            self._placed.add(each)
            if each.inputs:
                each.inherit(node.origins)
        return made
