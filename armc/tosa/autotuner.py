"""Equivalent forms of one piece of work, and the choice among them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from armc import native
from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.targets import Npu
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.rescales import legalize
from armc.tosa.serialize import serialize
from armc.tosa.workarounds import avoid_faults

Form = Callable[..., Value]
Cost = tuple[int, int]  # cycles and bytes of scratch

# A form must win by this much: a plainer one is more likely to fuse and cascade with its neighbours.
MARGIN = 0.98
# Cycles decide, but twice the scratch has to buy a fifth of them.
SCRATCH_WEIGHT = 0.3


class Site(NamedTuple):
    """One of the choices that are made for one operator of the model."""

    owner: Hashable
    number: int


class Autotuner:
    """Builds each form alone, asks its price, and keeps the cheapest.

    The first form is the plain one. It wins if there are no prices, or if the chooser is not optimize and it runs.
    """

    def __init__(
        self, price: Callable[[bytes], Cost] | None = None, *, optimize: bool = True, npu: Npu | None = None
    ) -> None:
        self.price, self.optimize, self.npu = price, optimize, npu
        self.used: list[str] = []
        self.shared: set[Value] = set()  # tensors with other readers, which makes a reshape of them a copy
        self.overrides: Mapping[Site, str] = {}
        self.passed_over: dict[Site, list[str]] = {}
        self.next_site: Site | None = None  # None during a trial
        self._prices: dict[Hashable, Cost | Refusal] = {}

    def __call__(
        self,
        forms: Mapping[str, Form],
        *operands: Value,
        max_slowdown: float = math.inf,
        scratch_weight: float = SCRATCH_WEIGHT,
    ) -> Value:
        site, self.next_site = self.next_site, None
        name = self.overrides.get(site, "") if site else ""
        try:
            if name not in forms:
                name = (
                    self._choose(forms, operands, max_slowdown, scratch_weight) if len(forms) > 1 else next(iter(forms))
                )
        finally:
            self.next_site = site and site._replace(number=site.number + 1)
        if site:
            self.passed_over[site] = [other for other in forms if other != name]
        if name != next(iter(forms)):
            self.used.append(name.partition(",")[0])
        return forms[name](*operands)

    def _trial(self, form: Form, operands: Sequence[Value]) -> Graph[Value]:
        ports = [build.placeholder(build.viewed(x).shape, x.qparams) for x in operands]
        shared = [port for port, x in zip(ports, operands, strict=True) if build.viewed(x) in self.shared]
        self.shared.update(shared)
        result = build.viewed(form(*(build.reshape(port, x.shape) for port, x in zip(ports, operands, strict=True))))
        readers = [
            Value("SLICE", [x], x.qparams, start=(0,) * x.rank, size=(1,) * x.rank) for x in shared if x.size > 1
        ]
        graph = Graph(ports, [result, *readers])
        legalize(graph)
        if self.npu:
            avoid_faults(graph, self.npu)
        return graph

    def _choose(
        self, forms: Mapping[str, Form], operands: Sequence[Value], max_slowdown: float, scratch_weight: float
    ) -> str:
        trials: dict[str, Graph[Value]] = {}
        refusals, used = [], list(self.used)
        for name, form in forms.items():
            try:
                trials[name] = self._trial(form, operands)
            except Refusal as refusal:
                refusals.append(refusal)
            if trials and not self.price:
                break
        self.used = used
        if len(trials) == 1:
            return next(iter(trials))
        best, lowest, allowed = None, math.inf, math.inf
        for name, price in zip(trials, self._price_all(list(trials.values())), strict=True):
            if isinstance(price, Refusal):
                refusals.append(price)
            elif (weight := price[0] * price[1] ** scratch_weight) < lowest * MARGIN and price[0] <= allowed:
                allowed = allowed if best else price[0] * max_slowdown if self.optimize else -1
                best, lowest = name, weight
        if best is None:
            raise refusals[0]
        return best

    def _price_all(self, graphs: list[Graph[Value]]) -> list[Cost | Refusal]:
        keys = [_structure(graph) for graph in graphs]
        unknown = {key: serialize(g).data for key, g in zip(keys, graphs, strict=True) if key not in self._prices}
        if unknown:
            self._prices.update(zip(unknown, native.in_parallel(self._ask, unknown.values()), strict=True))
        return [self._prices[key] for key in keys]

    def _ask(self, tosa: bytes) -> Cost | Refusal:
        assert self.price
        try:
            return self.price(tosa)
        except Refusal as refusal:
            return refusal


def _structure(graph: Graph[Value]) -> Hashable:
    """What a price depends on: operators, shapes and types, but not weights or scales."""
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    return tuple(
        (
            node.op,
            node.shape,
            node.dtype,
            node.qparams.zero_point == 0,
            tuple(numbers[x] for x in node.inputs),
            tuple(value for key, value in node.attrs.items() if key not in ("values", "factors", "code")),
        )
        for node in numbers
    )
