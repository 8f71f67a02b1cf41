"""The graph and the rewrite driver that armc's model graph and its TOSA dialect share."""

from __future__ import annotations

import fnmatch
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar


@dataclass(frozen=True)
class Origin:
    """One operator of the exported model, and where the user wrote it."""

    index: int
    operator: str
    module: str = ""
    source: str = ""  # file:line, relative to the model file
    aliases: tuple[str, ...] = field(default=(), compare=False)  # by which a flag can name it, besides its module

    @staticmethod
    def of_input(name: str, *, is_state: bool = False) -> Origin:
        shown = "the input" if name == "input" else f"the {'state' if is_state else 'input'} {name}"
        return Origin(0, shown, aliases=(shown, name))

    def __str__(self) -> str:
        place = ", ".join(filter(None, (self.module, self.source)))
        return f"{self.operator} ({place})" if place else self.operator

    def matching(self, patterns: Iterable[str]) -> str | None:
        """The first of the user's patterns that names it. One that names a module names everything inside it."""
        parts = self.module.split(".")
        paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        for each in patterns:
            if each in (*paths, *self.aliases) or any(fnmatch.fnmatchcase(path, each) for path in paths):
                return each
        return None


EDGE = Origin(0, "input and output formats")


class Vertex:
    """A node with one result. `users` and `exits` are valid once a graph has linked it."""

    op: Any

    def __init__(self, inputs: Iterable[Self]) -> None:
        self.inputs: tuple[Self, ...] = tuple(inputs)
        self.origins: tuple[Origin, ...] = ()  # the first is the one that the report names
        self.users: list[Self] = []
        self.exits = 0

    @property
    def kind(self) -> Hashable:
        return self.op

    @property
    def is_live(self) -> bool:
        return bool(self.users or self.exits)

    @property
    def is_private(self) -> bool:
        """Whether one node alone reads this one, so that the two may be merged."""
        return not self.exits and len(set(self.users)) == 1

    def inherit(self, origins: Iterable[Origin]) -> None:
        self.origins = tuple(dict.fromkeys((*self.origins, *origins)))

    def succeed(self, old: Self) -> None:
        """Take over whatever must outlive the node that this one replaces."""


T = TypeVar("T")
V = TypeVar("V", bound=Vertex)
Rule = Callable[[V], V | None]
_INPUTS = operator.attrgetter("inputs")


def ordered(roots: Iterable[T], known: Container[T] = (), inputs_of: Callable[[T], Sequence[T]] = _INPUTS) -> list[T]:
    """The roots and their ancestors, inputs first, stopping at `known` nodes."""
    done: dict[T, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack.extend((each, False) for each in reversed(inputs_of(node)))
    return list(done)


class _Live:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Vertex) and node.is_live


class Graph(Generic[V]):
    def __init__(self, inputs: Sequence[V], outputs: Sequence[V]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.rewrites: list[Rule[V]] = []  # each rule, once for each time that it applied
        self._frozen: tuple[V, ...] | None = None
        self.link()

    def nodes(self) -> Sequence[V]:
        return self._frozen or ordered([*self.inputs, *self.outputs])

    def freeze(self) -> None:
        """From now on, only a copy can be rewritten."""
        self._frozen = tuple(self.nodes())

    def copy(self, remake: Callable[[V, list[V]], V]) -> Graph[V]:
        """`remake` gives each node's twin, from the node and the twins of its inputs."""
        twins: dict[V, V] = {}
        for node in self.nodes():
            twins[node] = remake(node, [twins[x] for x in node.inputs])
        return Graph([twins[x] for x in self.inputs], [twins[x] for x in self.outputs])

    def link(self) -> None:
        assert not self._frozen, "the graph is frozen"
        nodes = self.nodes()
        for node in nodes:
            node.users, node.exits = [], 0
        for node in nodes:
            for source in node.inputs:
                source.users.append(node)
        for node in self.outputs:
            node.exits += 1

    def replace(self, old: V, new: V) -> None:
        """Put `new` in the place of `old`, drop what that leaves unused, and hand its origins on."""
        assert not self._frozen, "the graph is frozen"
        readers, fresh = list(dict.fromkeys(old.users)), ordered([new], known=_Live())
        for node in fresh:
            for source in node.inputs:
                source.users.append(node)
        for reader in readers:
            new.users += [reader] * reader.inputs.count(old)
            reader.inputs = tuple(new if each is old else each for each in reader.inputs)
        old.users = [user for user in old.users if user not in readers]
        if old.exits:
            self.outputs = [new if each is old else each for each in self.outputs]
            new.exits, old.exits = new.exits + old.exits, 0
        new.succeed(old)
        dropped = self._drop_unused(old)
        for heir in fresh or [new]:
            if heir.inputs:
                for node in sorted([old, *dropped], key=lambda each: each.kind != heir.kind):
                    heir.inherit(node.origins)

    @staticmethod
    def _drop_unused(root: V) -> list[V]:
        dropped, stack = [], [] if root.is_live else [root]
        while stack:
            node = stack.pop()
            dropped.append(node)
            for source in node.inputs:
                source.users.remove(node)
                if not source.is_live:
                    stack.append(source)
        return dropped

    def rewrite(self, rules: Sequence[Rule[V]]) -> None:
        """Apply the rules, in their order and from the inputs on, until none applies."""
        changed = True
        while changed:
            changed = False
            for node in self.nodes():
                while node.is_live:
                    found = _first_match(rules, node)
                    if not found:
                        break
                    rule, new = found
                    self.replace(node, new)
                    self.rewrites.append(rule)
                    node, changed = new, True


def _first_match(rules: Sequence[Rule[V]], node: V) -> tuple[Rule[V], V] | None:
    for rule in rules:
        new = rule(node)
        if new is not None:
            return rule, new
    return None
