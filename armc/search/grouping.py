"""Which layers to run in groups of channels, and in how many."""

from armc.options import Options
from armc.quantization import channel_groups
from armc.quantization.calibration import Calibration
from armc.quantization.noise import Shares
from armc.quantization.planning import Plan
from armc.search import estimates, worth
from armc.search.widening import estimated_cost, likeliest, rungs_of, widenings

# What each further group adds, as measured with Vela: a share of the chain's cycles, and a table.
_SLOWDOWN, _CYCLES, _FLASH = 0.04, 600, 600
_SLOWDOWN_OF_HALF_BLOCKS = 0.7
_FEWEST_SAMPLES = 8  # that can show each channel's range


def worthwhile_groups(
    calibration: Calibration, plan: Plan, shares: Shares, sample_count: int, options: Options
) -> dict[str, list[int]]:
    """The cuts for `channel_groups.in_groups`."""
    chains = channel_groups.find_chains(calibration.module)
    if not chains or sample_count < _FEWEST_SAMPLES:
        return {}
    # Groups must be as good a bargain as the last tensor that would get 16 bits without them.
    rungs = rungs_of(widenings(calibration, plan, shares, options), shares)
    worth_of_noise = worth.worth_of_less_noise(rungs[likeliest(rungs)].noise)
    plain = estimated_cost(plan, options)
    chosen = {}
    for chain in chains:
        ranges = channel_groups.ranges_of(chain, calibration)
        if ranges is None or any(step.name not in shares.tensors for step in chain.steps[:2]):
            continue
        noise = shares.of_rounding(chain.steps[:2])
        cycles = estimates.total_cycles(chain.steps, options.resolved_target)
        slowdown = _SLOWDOWN if len(ranges) > channel_groups.BLOCK else _SLOWDOWN_OF_HALF_BLOCKS
        price_of_a_group = worth.price(plain, options.resolved_target, slowdown * cycles + _CYCLES, flash=_FLASH)
        outcomes = []
        for count in range(1, min(channel_groups.MOST_GROUPS, len(channel_groups.possible_ends(len(ranges)))) + 1):
            cuts, remaining = channel_groups.best_cuts(ranges, shares.sensitivities[chain.table.name], count)
            # Channels reach further on other samples than on these, so only half of the decibels are counted on.
            outcomes.append((worth_of_noise * noise * remaining**0.5 + price_of_a_group * count, cuts))
        _, cuts = min(outcomes)
        if cuts:
            chosen[chain.name] = cuts
    return chosen
