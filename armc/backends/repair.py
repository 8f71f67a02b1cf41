"""Builds a region, and where Vela rejects or miscompiles it, finds the operator at fault. Vela does not say which."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator

from armc.backends.context import reconsidered
from armc.backends.lower import BARRIERS, Refused, Region, barrier_site, lower
from armc.backends.stream_check import Miscompiled
from armc.core.errors import Refusal
from armc.ir.graph import Lowering, Node
from armc.ops.views import Reshape
from armc.targets.vela import Vela
from armc.tosa.autotuner import Site

_MOST_FORMS = 6  # that are tried for one operator


def build_region(ctx: Lowering, vela: Vela | None, nodes: list[Node]) -> Region:
    """Raises Refused for the operators that have to leave it."""
    tried: set[tuple[Site, str]] = set()

    def fault_of(part: list[Node]) -> Refusal | None:
        outcome = _attempt(ctx, vela, part)
        return outcome if isinstance(outcome, Refusal) else None

    while True:
        whole = _attempt(ctx, vela, nodes, is_whole=True)
        if isinstance(whole, Region):
            return whole
        if not isinstance(whole, Miscompiled):
            alone = {node: fault_of([node]) for node in nodes if not isinstance(node.op, Reshape)}
            refusals = {node: why for node, why in alone.items() if why and not isinstance(why, Miscompiled)}
            if refusals:
                raise Refused(refusals)
        end = bisect.bisect(range(1, len(nodes)), False, key=lambda end: fault_of(nodes[:end]) is not None)
        culprit, before = nodes[end], ctx.choose.overrides
        for site, form in [remedy for remedy in _remedies(ctx, culprit) if remedy not in tried]:
            tried.add((site, form))
            ctx.choose.overrides = {**before, site: form}
            if not fault_of(nodes[: end + 1]):
                break
        else:
            ctx.choose.overrides = before
            raise Refused({culprit: whole})


def _attempt(ctx: Lowering, vela: Vela | None, nodes: list[Node], *, is_whole: bool = False) -> Region | Refusal:
    try:
        region = lower(ctx, nodes)
        region.compile(ctx.target, vela)
        better = reconsidered(ctx, vela, region) if is_whole and vela else region
        if better is not region:
            with contextlib.suppress(Miscompiled):
                if ctx.checks_streams:
                    better.check()
                return better
        if ctx.checks_streams:
            region.check()
    except Refusal as refusal:
        return refusal
    return region


def _remedies(ctx: Lowering, node: Node) -> Iterator[tuple[Site, str]]:
    """Other forms come first, since a barrier is one more pass over a tensor."""
    others = (
        (site, form) for site, forms in ctx.choose.passed_over.items() if site.owner == node.name for form in forms
    )
    yield from itertools.islice(others, _MOST_FORMS)
    yield from ((barrier_site(node), barrier) for barrier in BARRIERS if ctx.target.npu)
