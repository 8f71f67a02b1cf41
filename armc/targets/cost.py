"""What a piece of work costs on an NPU, and how cycles, SRAM and flash are weighed against each other."""

from typing import NamedTuple

# Cycles decide, but twice the scratch has to buy a fifth of them, and four bytes of flash have to buy one.
SCRATCH_WEIGHT = 0.3
CYCLES_PER_FLASH_BYTE = 0.25


class Cost(NamedTuple):
    cycles: int  # with the waits for the weight decoder
    scratch: int
    flash: int

    def weighed(self, scratch_weight: float = SCRATCH_WEIGHT) -> float:
        """One figure, of which less is better."""
        return float((self.cycles + CYCLES_PER_FLASH_BYTE * self.flash) * max(self.scratch, 1) ** scratch_weight)
