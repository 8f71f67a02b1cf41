"""Equivalent forms of one piece of work, and the choice among them.

Each is compiled alone, once for each content, weights included. The cheapest wins: by cycles, with lesser weights on
scratch and flash. The cycles include the U85's waits for its weight decoder. Besides the plain forms, there are:

- convolution: width folded, or taps gathered, into depth for few channels; space-to-depth or subsampling for strides
  over 3; interleaving for dilations; dense blocks for groups and multipliers; depth-to-space if transposed; on the
  U85, the channels of a thin 1x1 layer as two taps
- transpose: part of a copy on the U85, a convolution with ones, slices, tiles, or several steps
- Fourier transform: two small products, for each of three radices
- sum, maximum: a convolution, two steps, by halves, or after a transpose
- arithmetic with a constant tensor: after a copy of the constant from flash to SRAM
- matmul on the U55: the product of the transposes, or a part of the batch at a time; both need less scratch
- an expansion before a depthwise layer or a pool: slices of its channels, where it sets the peak of scratch
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from armc import native
from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.targets import Npu
from armc.targets.cost import SCRATCH_WEIGHT, Cost
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.rescales import legalize
from armc.tosa.serialize import serialize
from armc.tosa.workarounds import avoid_faults

Form = Callable[..., Value]

# A form must win by this much: a plainer one is more likely to fuse and cascade with its neighbours.
MARGIN = 0.98
# And by this much where plain forms are asked for: some plain transposes take a thousand times as long as they need.
_MARGIN_OVER_PLAIN = 0.25
# A form that loses by less than this may still win beside its neighbours. The plain form has a wider chance.
_CLOSE, _CLOSE_IF_PLAIN = 1.3, 3.0


class Site(NamedTuple):
    """One of the choices that are made for one operator of the model."""

    owner: str  # the name of a node
    number: int


Choices = Mapping[Site, str]


class Rival(NamedTuple):
    """A form that lost a close call."""

    name: str
    stake: float | None  # the winner's cycles, less the more clearly it won. None if no trial could tell


class Costs:
    """Vela's cost of each graph that was ever tried with one setting. It is asked once for each content."""

    def __init__(self, ask: Callable[[bytes], Cost]) -> None:
        self.ask = ask
        self._known: dict[Hashable, Cost | Refusal] = {}

    def __call__(self, graphs: Sequence[Graph[Value]]) -> list[Cost | Refusal]:
        keys = [_content(graph) for graph in graphs]
        unknown = {key: serialize(g).data for key, g in zip(keys, graphs, strict=True) if key not in self._known}
        if unknown:
            self._known.update(zip(unknown, native.in_parallel(self._outcome, unknown.values()), strict=True))
        return [self._known[key] for key in keys]

    def _outcome(self, tosa: bytes) -> Cost | Refusal:
        try:
            return self.ask(tosa)
        except Refusal as refusal:
            return refusal


class Autotuner:
    """Builds each form alone, asks its cost, and keeps the cheapest, unless `overrides` names one.

    The first form is the plain one. It wins if there are no costs, or if `optimize` is off and it is not far worse.
    """

    def __init__(
        self,
        costs: Costs | None = None,
        overrides: Choices | None = None,
        *,
        optimize: bool = True,
        npu: Npu | None = None,
    ) -> None:
        self.costs, self.optimize, self.npu = costs, optimize, npu
        self.overrides: Choices = overrides or {}
        self.used: list[str] = []  # the forms that are not the plain one, as the report names them
        self.chosen: dict[Site, str] = {}
        self.passed_over: dict[Site, list[str]] = {}
        self.rivals: dict[Site, list[Rival]] = {}
        self.shared: set[Value] = set()  # tensors with other readers, which makes a reshape of them a copy
        self.next_site: Site | None = None  # None during a trial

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
                name, rivals = next(iter(forms)), list[Rival]()
                if len(forms) > 1:
                    name, rivals = self._choose(forms, operands, max_slowdown, scratch_weight)
                if site and rivals:
                    self.rivals[site] = rivals
        finally:
            self.next_site = site._replace(number=site.number + 1) if site else None
        if site and len(forms) > 1:
            self.chosen[site] = name
            self.passed_over[site] = [other for other in forms if other != name]
        if name != next(iter(forms)):
            self.used.append(name.partition(",")[0])
        return forms[name](*operands)

    def untried(self, site: Site, names: Sequence[str]) -> str:
        """A choice that no trial of a part can make: the first name, unless `overrides` has another."""
        name = self.overrides[site] if self.overrides.get(site) in names else names[0]
        self.chosen[site], self.passed_over[site] = name, [other for other in names if other != name]
        self.rivals[site] = [Rival(other, None) for other in self.passed_over[site]]
        if name != names[0]:
            self.used.append(name)
        return name

    def _trial(self, form: Form, operands: Sequence[Value]) -> Graph[Value]:
        ports = [build.placeholder(build.settled_shape(x), x.qparams) for x in operands]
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
    ) -> tuple[str, list[Rival]]:
        trials: dict[str, Graph[Value]] = {}
        refusals, used = [], list(self.used)
        for name, form in forms.items():
            try:
                trials[name] = self._trial(form, operands)
            except Refusal as refusal:
                refusals.append(refusal)
            if trials and not self.costs:
                break
        self.used = used
        if len(trials) == 1:
            return next(iter(trials)), []
        best, lowest, allowed, prices = None, math.inf, math.inf, dict[str, Cost]()
        margin = MARGIN if self.optimize else _MARGIN_OVER_PLAIN
        costs = self.costs(list(trials.values())) if self.costs else []
        for name, cost in zip(trials, costs, strict=True):
            if isinstance(cost, Refusal):
                refusals.append(cost)
                continue
            prices[name] = cost
            weight = cost.weighed(scratch_weight)
            if weight < lowest * margin and cost.cycles <= allowed:
                allowed = allowed if best else cost.cycles * max_slowdown
                best, lowest = name, weight
        if best is None:
            raise refusals[0]
        return best, _rivals(prices, best)


def _rivals(prices: Mapping[str, Cost], best: str) -> list[Rival]:
    rivals = []
    for place, (name, cost) in enumerate(prices.items()):
        reach, loss = _CLOSE if place else _CLOSE_IF_PLAIN, max(cost.weighed() / prices[best].weighed(), 1)
        if name != best and loss < reach:
            rivals.append(Rival(name, prices[best].cycles * (1 - math.log(loss, reach))))
    return rivals


def _content(graph: Graph[Value]) -> Hashable:
    """What a cost depends on: operators, shapes, types, and the weights, which Vela compresses. Not the scales."""
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    return tuple(
        (
            node.op,
            node.shape,
            node.dtype,
            node.qparams.zero_point == 0,
            tuple(numbers[x] for x in node.inputs),
            tuple(value for key, value in node.attrs.items() if key not in ("values", "factors", "code")),
            "CONV" in node.op and hashlib.sha1(node.inputs[1].attrs["values"].tobytes()).digest(),
        )
        for node in numbers
    )
