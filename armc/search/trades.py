"""Spends a given amount of noise where it saves most: on coarser weights, on weak channels, and on sparsity."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from armc.search.aims import grouped
from armc.search.compensation import two_of_four
from armc.search.planner import Planner
from armc.search.recipe import LayerRecipe, Recipe
from armc.search.savings import Savings
from armc.search.weak_channels import weakest_first

# Four times the noise saves a bit of each weight. So at the margin, a byte costs this many times a weight's noise.
_NOISE_OF_A_BYTE = 8 * math.log(4)


@dataclass(frozen=True)
class _Offer:
    price: float  # noise for each unit saved
    noise: float
    layer: str
    channels: tuple[int, ...] = ()  # none for sparsity


class Trades:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._sparsity_noise = functools.cache(self._measure_sparsity)

    @functools.cached_property
    def _weak_channels(self) -> dict[str, list[tuple[list[int], float]]]:
        aims, measured = self.planner.aims, self.planner.sensitivities
        return {
            name: list(weakest_first(link.width, [(aims[x.name], measured[x.name].to_error) for x in link.readers]))
            for name, link in self.planner.links.items()
            if all(reader.name in measured for reader in link.readers)
        }

    def _measure_sparsity(self, name: str) -> float:
        aim = self.planner.aims[name]
        weight = grouped(aim.layer.op.weight, 1)
        error = two_of_four(weight, aim.moments)[0] - weight
        return float((error @ aim.moments.covariance * error).sum(2)[0] @ self.planner.sensitivities[name].to_error)

    def _offers(self, savings: Savings) -> Iterator[_Offer]:
        planner = self.planner
        for name, batches in self._weak_channels.items():
            saving = savings.of_channel(planner.links[name])
            if saving:
                # A later batch counts on the earlier ones, so it is never the cheaper.
                prices = itertools.accumulate((noise / saving / len(gone) for gone, noise in batches), max)
                for price, (gone, noise) in zip(prices, batches, strict=True):
                    yield _Offer(price, noise, name, tuple(planner.channels_of(name)[gone].tolist()))
        for name in filter(planner.can_be_sparse, planner.sensitivities):
            saving = sum(map(savings.of_sparsity, planner.aims[name].nodes))
            if saving:
                noise = self._sparsity_noise(name)
                yield _Offer(noise / saving, noise, name)

    def recipe(self, start: Recipe, savings: Savings, noise: float, caution: float) -> Recipe:
        """All trades have one price, at which they add up to `noise`. Those that change a layer's structure pay
        `caution` times as much, since their estimates are the rougher."""
        aims, measured = self.planner.aims, self.planner.sensitivities
        rates = {name: savings.of_byte(aims[name].layer) / _NOISE_OF_A_BYTE for name in measured}
        rate = sum(each * aims[name].layer.op.weight.numel() for name, each in rates.items())
        layers, passed_over = {name: LayerRecipe() for name in aims}, set[str]()
        for offer in sorted(self._offers(savings) if caution < math.inf else (), key=lambda offer: offer.price):
            if offer.noise + caution * offer.price * rate > noise or (offer.channels and offer.layer in passed_over):
                if offer.channels:
                    passed_over.add(offer.layer)
                continue
            noise -= offer.noise
            layers[offer.layer].removed = sorted([*layers[offer.layer].removed, *offer.channels])
            layers[offer.layer].sparse |= not offer.channels
        for name in (name for name in rates if rates[name]):
            weight = aims[name].layer.op.weight
            steps = (noise * rates[name] / rate * weight[0].numel() / measured[name].to_step).sqrt()
            if (steps > weight.abs().amax((1, 2, 3)) / 127).any():
                layers[name].step = float(f"{float(steps.median()):.3g}")
        return replace(start, fitted=True, layers={name: x for name, x in layers.items() if x != LayerRecipe()})
