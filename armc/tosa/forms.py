"""Equivalent forms of one piece of work, and the choice among them."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from armc import native
from armc.dag import Graph
from armc.errors import Refusal
from armc.tosa.activations import hoist_activations
from armc.tosa.build import placeholder
from armc.tosa.dialect import Node
from armc.tosa.rescales import legalize
from armc.tosa.serialize import serialize

Form = Callable[..., Node]
Price = Callable[[bytes], tuple[int, int]]  # cycles and scratch of a TOSA file; raises Refusal if it cannot run

# A form must win by this much: a plainer one is more likely to fuse and cascade with its neighbours.
MARGIN = 0.98


class Chooser:
    """Builds each form alone, asks its price, and keeps the cheapest. With no prices, the first that builds wins."""

    def __init__(self, price: Price | None = None, *, thrifty: bool = True) -> None:
        self.price, self.thrifty = price, thrifty
        self.used: list[str] = []
        self._prices: dict[Hashable, tuple[int, int] | Refusal] = {}

    def __call__(self, forms: Mapping[str, Form], *operands: Node) -> Node:
        name = self._choose(forms, operands) if len(forms) > 1 else next(iter(forms))
        if name != next(iter(forms)):
            self.used.append(name)
        return forms[name](*operands)

    def _choose(self, forms: Mapping[str, Form], operands: Sequence[Node]) -> str:
        trials: dict[str, Graph[Node]] = {}
        refusals, used = [], list(self.used)
        for name, form in forms.items():
            inputs = [placeholder(x.shape, x.quant) for x in operands]
            try:
                trials[name] = Graph(inputs, [form(*inputs)])
                legalize(trials[name])
                hoist_activations(trials[name])
            except Refusal as refusal:
                trials.pop(name, None)
                refusals.append(refusal)
            if trials and not self.price:
                break
        self.used = used
        if len(trials) == 1:
            return next(iter(trials))
        best, lowest = None, float("inf")
        for name, price in zip(trials, self._price_all(list(trials.values())), strict=True):
            if isinstance(price, Refusal):
                refusals.append(price)
            elif (weight := _weigh(*price)) < lowest * MARGIN and (best is None or self.thrifty):
                best, lowest = name, weight
        if best is None:
            raise refusals[0]
        return best

    def _price_all(self, graphs: list[Graph[Node]]) -> list[tuple[int, int] | Refusal]:
        keys = [_structure(graph) for graph in graphs]
        unknown = {key: serialize(g).data for key, g in zip(keys, graphs, strict=True) if key not in self._prices}
        self._prices.update(zip(unknown, native.in_parallel(self._ask, unknown.values()), strict=True))
        return [self._prices[key] for key in keys]

    def _ask(self, tosa: bytes) -> tuple[int, int] | Refusal:
        assert self.price
        try:
            return self.price(tosa)
        except Refusal as refusal:
            return refusal


def _weigh(cycles: int, scratch: int) -> float:
    """Cycles decide, but twice the scratch has to buy a fifth of them."""
    return float(cycles * scratch**0.3)


def _structure(graph: Graph[Node]) -> Hashable:
    """What a price depends on: operators, shapes and types, but not weights or scales."""
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    return tuple(
        (
            node.op,
            node.shape,
            node.dtype,
            node.quant.zero_point == 0,
            tuple(numbers[x] for x in node.inputs),
            tuple(value for key, value in node.attrs.items() if key not in ("values", "factors", "code")),
        )
        for node in numbers
    )
