"""The precision of a default build: rules and gradients propose, the simulator and Vela measure, `worth` decides."""

import functools
import math
from dataclasses import replace

from armc.core.errors import ArmcError
from armc.core.words import plural
from armc.data.samples import Samples
from armc.ir.module import Module
from armc.quantization.calibration import calibrate
from armc.quantization.draft import Overrides
from armc.quantization.idle_channels import without_idle_channels
from armc.quantization.noise import Noise, NoiseMeter, Shares
from armc.quantization.planning import plan
from armc.quantization.wild_samples import WildSamples, find_wild_samples
from armc.search import worth
from armc.search.building import Builder
from armc.search.coarsening import coarsening, weight_count
from armc.search.fitting_set import Halves, branch_tags, halves
from armc.search.ladder import Candidate, Ladder
from armc.search.recipe import Recipe
from armc.search.refit import LayerWish, refitted
from armc.search.rounding import brief_aims, may_change
from armc.search.steady_errors import without_steady_errors
from armc.search.widening import likeliest

_GAIN_WITHOUT_WILD_SAMPLES = 4  # times less noise on the others
# Times by which an estimated price may be too high: of a low rung, of a high one, and from one rung to the next.
_ERROR_OF_ESTIMATES, _ERROR_OF_A_FAR_RUNG, _ERROR_OF_A_STEP = 2, 3, 8
_UNFORESEEN = 4  # times the noise that the gradients foresee. They then miss its source, and rank it last.
_FEWEST_WEIGHTS, _LEAST_SAVING = 16_384, 0.02  # that coarser weights are worth a trial for
_NEGLIGIBLE, _CLEARLY_WORSE = 0.005, 0.05  # as prices


class Precision:
    """The candidates for one model. `plain` is the int8 plan that the rules give, and `best()` what a user gets."""

    def __init__(self, module: Module, samples: Samples, builder: Builder) -> None:
        self.builder, self.options = builder, builder.options
        self.samples = samples
        self.left_out: WildSamples | None = None
        self.plain, self.meter = self._calibrated(module, samples)
        self.module = module
        self._losses: dict[int, float] = {}  # by the number of a rung
        self._measured_over_foreseen = 1.0  # on the first rung that is tried

    def _calibrated(self, module: Module, samples: Samples) -> tuple[Candidate, NoiseMeter]:
        calibration, planned = without_idle_channels(calibrate(module, samples, self.options), self.options)
        meter = NoiseMeter(calibration.module, samples, self.options.resolved_target)
        return Candidate(calibration, planned, Recipe(), self.builder, meter.total), meter

    def best(self) -> Candidate:
        if self.plain.noise > worth.RUINED:
            self._leave_out_wild_samples()
        if self.plain.measured.most < worth.FINE:
            best = self.plain
        elif self.is_sound:
            best = self._best_for_nearly_nothing()
        else:
            best = self._climb(likeliest(self.ladder.rungs))
        best = self._corrected(self._coarser(best))
        return self.fitted(best) if best.noise > worth.POOR else best

    def _coarser(self, candidate: Candidate) -> Candidate:
        """With weights that compress better, as far as the outputs cannot show it."""
        if not self._may_be_coarser(candidate):
            return candidate
        weights = weight_count(candidate.plan)
        if weights < _FEWEST_WEIGHTS or not self.halves or self.halves.unjudged:
            return candidate
        if candidate is self.plain:
            shares, foreseen = self._plain_shares, self._plain_shares.total
        else:
            shares, foreseen = self.ladder.shares, self.ladder.rungs[candidate.rung].noise
        spare = worth.spare_noise(min(foreseen, candidate.measured.most), candidate.measured.most, self.meter.level)
        found = coarsening(candidate.plan, shares, spare)
        if found.saved_bytes < _LEAST_SAVING * weights:
            return candidate
        overrides = Overrides(dict.fromkeys(candidate.recipe.int16, 16), found.steps)
        planned = plan(candidate.calibration, self.options, overrides)
        if candidate.recipe.compensated:
            planned = self.ladder.compensated(planned)
        coarser = replace(candidate, plan=planned, is_coarser=True)
        return coarser if coarser.noise <= candidate.measured.most + spare else candidate

    def _may_be_coarser(self, candidate: Candidate) -> bool:
        wants_more_bits = self.options.int16 or self.options.int16_layer
        return bool(self.options.vela) and not wants_more_bits and candidate.measured.most < worth.SOUND

    def _corrected(self, candidate: Candidate) -> Candidate:
        """With the steady errors of its activations taken out of its biases, unless that is clearly worse."""
        if candidate.measured.most < worth.FINE:
            return candidate
        planned = without_steady_errors(candidate.plan, self.samples, self.options.resolved_target)
        if planned is candidate.plan:
            return candidate
        corrected = replace(candidate, plan=planned)
        tolerated = min(candidate.measured.most, candidate.noise * worth.LEAST_GAIN)
        return corrected if corrected.noise <= tolerated else candidate

    @property
    def is_sound(self) -> bool:
        return self.plain.measured.most < worth.SOUND

    @functools.cached_property
    def ladder(self) -> Ladder:
        return Ladder(self.plain, self._plain_shares, self.meter, self.samples)

    @functools.cached_property
    def _plain_shares(self) -> Shares:
        return self.meter.shares(self.plain.plan)

    def _leave_out_wild_samples(self) -> None:
        wild = find_wild_samples(self.plain.plan.module, self.samples)
        if not wild:
            return
        others = self.samples.select(at for at in range(len(self.samples)) if at not in wild.numbers)
        if set(branch_tags(self.module, others)) != set(branch_tags(self.module, self.samples)):
            return  # they are all that shows some method or branch
        plain, meter = self._calibrated(self.module, others)
        if plain.noise * _GAIN_WITHOUT_WILD_SAMPLES < meter.total(self.plain.plan).mean:
            self.plain, self.meter, self.samples, self.left_out = plain, meter, others, wild

    def _best_for_nearly_nothing(self) -> Candidate:
        """Nothing is built unless the gradients foresee a gain, since most models end here."""
        rungs = self.ladder.rungs
        target = self.options.resolved_target
        nearly_free = 0 if target.core else worth.nearly_free_price(self.ladder.estimate, target)
        start = likeliest(rungs, _ERROR_OF_ESTIMATES * nearly_free)
        foresees_gain = rungs[start].noise * worth.LEAST_GAIN < rungs[0].noise
        if not foresees_gain and rungs[0].noise < worth.SOUND:
            return self.plain
        pooled = self._plain_measured_twice()
        if pooled.most > worth.SOUND:
            self.plain.measured = pooled
            del self.ladder  # which lacks the candidates that a sound model does not get
            return self._climb(likeliest(self.ladder.rungs))
        return self._climb(start) if foresees_gain else self.plain

    def _plain_measured_twice(self) -> Noise:
        """The first rung has the plain plan's widths. If it is far noisier, the samples just happened to round well."""
        first, second = self.plain.measured, self.ladder[0].measured
        return Noise((first.mean + second.mean) / 2, (first.most + second.most) / 2)

    def _climb(self, start: int) -> Candidate:
        """The best rung that is found from this one, or the plain plan if that is no worse."""
        ladder = self.ladder
        self._measured_over_foreseen = ladder[start].noise / max(ladder.rungs[start].noise, 1e-30)
        while start > 0 and self._loss_of(start) == math.inf:
            start -= 1
        best = self._downwards(start, self._upwards(start))
        if not self.is_sound:
            best = self._by_a_leap(best)
        is_gain = ladder[best].noise * worth.LEAST_GAIN < self.plain.noise
        plain_loss = self._likely_harm(self.plain.measured, self._plain_shares.total)
        return ladder[best] if is_gain and self._loss_of(best) < plain_loss else self.plain

    def _upwards(self, best: int) -> int:
        """A rung may show no gain by chance, so it goes on until it can no longer pay."""
        ladder, loss = self.ladder, self._loss_of
        for number in range(best + 1, len(ladder)):
            last = number - 1
            least_step = (ladder.rungs[number].price - ladder.rungs[last].price) / _ERROR_OF_A_STEP
            least_price = self._price_of(last) + max(least_step, _NEGLIGIBLE)
            if least_price > loss(best) or loss(last) > loss(best) + _CLEARLY_WORSE:
                break
            if self._beats(number, best):
                best = number
        return best

    def _downwards(self, start: int, best: int) -> int:
        """A price may fall by a step, as a peak of memory goes. So it goes on until the noise alone costs too much.

        Unseen samples fare worse than calibration's, so a rung that may be poor must win clearly.
        """
        for number in reversed(range(start)):
            margin = _NEGLIGIBLE if self.ladder[number].measured.most < worth.SOUND else _CLEARLY_WORSE
            if self._harm_of(number) + margin >= self._loss_of(best):
                break
            if self._beats(number, best, self.ladder.rungs[number].price / _ERROR_OF_A_FAR_RUNG, margin):
                best = number
        return best

    def _by_a_leap(self, best: int) -> int:
        """Gradients miss some errors, such as a root's of a square that rounds to zero. A far rung may mend them.

        And the top rung converts nothing between widths, so it may cost less than those below it.
        """
        ladder, top = self.ladder, len(self.ladder) - 1
        is_unforeseen = ladder[best].noise > _UNFORESEEN * ladder.rungs[best].noise
        if is_unforeseen and self._beats(top, best, least_price=self._price_of(best)):
            return top
        may_be_poor = ladder[best].measured.most > worth.SOUND
        for number in range(best + 1, len(ladder)) if may_be_poor else [top]:
            lower = [each for each, loss in self._losses.items() if each < number and loss < math.inf]
            known = self._price_of(max(lower)) if lower else 0.0
            least_price = max(ladder.rungs[number].price / _ERROR_OF_A_FAR_RUNG, known / _ERROR_OF_ESTIMATES)
            if self._beats(number, best, least_price):
                best = number
        return best

    def _beats(self, number: int, other: int, least_price: float = 0.0, margin: float = _NEGLIGIBLE) -> bool:
        """The cheap checks come first: a simulation takes a while, and a build longer."""
        to_beat = self._loss_of(other) - margin
        if least_price >= to_beat or least_price + self._harm_of(number) >= to_beat:
            return False
        return self._loss_of(number) < to_beat

    def _harm_of(self, number: int) -> float:
        return self._likely_harm(self.ladder[number].measured, self.ladder.rungs[number].noise)

    def _likely_harm(self, measured: Noise, foreseen: float) -> float:
        """A few samples round luckily or not. Within that doubt, the gradients' smoother curve has an equal say."""
        between = math.sqrt(measured.mean * max(foreseen, 0) * self._measured_over_foreseen)
        return worth.measured_harm(min(max(between, measured.least), measured.most))

    def _price_of(self, number: int) -> float:
        return self._loss_of(number) - self._harm_of(number)

    def _loss_of(self, number: int) -> float:
        if number not in self._losses:
            self._losses[number] = self._loss(self.ladder[number])
        return self._losses[number]

    def _loss(self, candidate: Candidate) -> float:
        """The harm of its noise plus its price. Infinite for one that may not be taken."""
        plain = self.plain
        price = worth.price_of(candidate.cost, plain.cost, self.options.resolved_target)
        wide = plural(len(candidate.recipe.int16), "16-bit tensor")
        self.options.trial(f"build {len(self._losses) + 1}: {worth.decibels(candidate.noise)} dB with {wide}")
        if len(candidate.built.refusals) > len(plain.built.refusals):
            return math.inf
        if self.is_sound and not self._is_nearly_free(candidate):
            return math.inf
        return self._harm_of(candidate.rung) + price

    def _is_nearly_free(self, candidate: Candidate) -> bool:
        """On a Cortex-M, a .pte would run 16-bit layers in float, and its users would have to link those kernels."""
        if self.options.resolved_target.core and candidate.recipe.int16:
            return False
        return worth.is_nearly_free(candidate.cost, self.plain.cost)

    @functools.cached_property
    def halves(self) -> Halves | None:
        try:
            return halves(self.module, self.samples)
        except ArmcError:  # they are too few
            return None

    def fitted(self, candidate: Candidate) -> Candidate:
        """With its weights fitted on half of the samples, if the other half shows a gain. It costs nothing to run."""
        if not self.halves:
            return candidate
        self.options.trial("fitting the weights")
        unfitted, target = candidate.plan, self.options.resolved_target
        aims, fitting = brief_aims(unfitted, self.halves.fitted)
        wishes = {
            name: LayerWish.finest(aim)
            for name, aim in aims.items()
            if aim.is_plain and may_change(aim, unfitted) and name not in self.halves.unjudged
        }
        if not wishes:
            return candidate
        fitted = refitted(unfitted, wishes, fitting, target)
        meter = NoiseMeter(unfitted.module, self.halves.judged, target)
        gain = meter.total(unfitted).mean / max(meter.total(fitted).mean, 1e-30)
        if gain < worth.LEAST_GAIN:
            return candidate
        recipe = replace(candidate.recipe, fitted=True)
        noise = Noise(candidate.measured.mean / gain, candidate.measured.most / gain)
        return replace(candidate, plan=fitted, recipe=recipe, measure=lambda _: noise)
