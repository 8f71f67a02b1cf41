"""Which layers to compute twice, so that 16 bits for their next layer take no SRAM from a skip connection."""

from armc.options import Options
from armc.quantization.noise import Shares
from armc.quantization.planning import Plan
from armc.quantization.recomputing import find_skips
from armc.search import estimates, worth
from armc.search.widening import estimated_cost


def worthwhile_copies(plan: Plan, shares: Shares, options: Options) -> list[str]:
    """The names for `recomputing.with_copies`. A copy that gets no more bits is dropped when the plan is applied."""
    target, plain, memory = options.resolved_target, estimated_cost(plan, options), estimates.Memory(plan)
    chosen = []
    for skip in find_skips(plan.module):
        price_of_a_copy = worth.price(plain, target, estimates.total_cycles(skip.steps, target))
        price_of_sram = worth.price(plain, target, scratch=memory.growth(skip.steps))
        if price_of_a_copy < min(price_of_sram, worth.harm(shares.of_rounding(skip.steps))):
            chosen.append(skip.name)
    return chosen
