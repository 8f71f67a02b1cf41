"""The report's part on precision: what was widened, what --minimize traded, and which builds it tried."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from armc.core.words import plural

UNITS = {"flash": "bytes of program", "cycles": "NPU cycles", "sram": "bytes of SRAM"}
LAYER_TITLES = ("layer", "channels", "bits", "weight bytes", "NPU cycles", "")


@dataclass
class Figures:
    flash_bytes: int  # of the program without its record, wherever the memory mode runs it from
    npu_cycles: int | None  # with the waits for the weight decoder
    sram_bytes: int | None

    def of(self, figure: str) -> int:
        return {"flash": self.flash_bytes, "cycles": self.npu_cycles, "sram": self.sram_bytes}[figure] or 0


@dataclass
class LayerTrade:
    """Each pair is before and after."""

    layer: str
    channels: list[int] | None = None
    weight_bits: list[float] | None = None  # their entropy, which is about what an Ethos-U stores
    weight_bytes: list[int] | None = None
    npu_cycles: list[int] | None = None
    changes: list[str] = field(default_factory=list)  # "2:4 sparse", "int16" or "on the CPU"

    @property
    def bytes_saved(self) -> int:
        return self.weight_bytes[0] - self.weight_bytes[-1] if self.weight_bytes else 0

    @property
    def cells(self) -> tuple[str, ...]:
        pairs = (self.channels, self.weight_bits, self.weight_bytes, self.npu_cycles)
        texts = (" > ".join(f"{each:,}" for each in dict.fromkeys(pair or ())) for pair in pairs)
        return self.layer, *texts, ", ".join(self.changes)

    @property
    def summary(self) -> str:
        """For a terminal, which is too narrow for the cells of a large model."""
        parts = zip(self.cells[1:], LAYER_TITLES[1:], strict=True)
        return ", ".join(f"{cell} {title}".strip() for cell, title in parts if cell and (" > " in cell or not title))


@dataclass
class Traded:
    before: Figures  # with nothing traded
    after: Figures
    layers: list[LayerTrade]
    schedule: list[str]

    @property
    def gains(self) -> Iterator[str]:
        for figure, unit in UNITS.items():
            old, new = self.before.of(figure), self.after.of(figure)
            if old and new != old:
                yield f"{old:,} > {new:,} {unit} ({new / old - 1:+.0%})"


@dataclass
class Widened:
    """What a default build has that plain int8 has not, since the simulator showed it to be worth its cost."""

    int16_layers: list[str]  # whose results have 16 bits, the most useful first
    grouped_layers: list[str]  # whose channels have a scale for each group
    weights: str | None  # "compensated" for each other's rounding, or also "fitted" to the float layers' results
    snr_db: list[float]  # before and after, as simulated on calibration samples
    growth: dict[str, float]  # of each cost that is known, such as "cycles": 0.1 is 10% more

    def __str__(self) -> str:
        changes = []
        if self.int16_layers:
            others = f" and {len(self.int16_layers) - 1} more" if len(self.int16_layers) > 1 else ""
            changes.append(f"16 bits for {self.int16_layers[0]}{others}")
        if self.grouped_layers:
            changes.append(f"groups of channels in {plural(len(self.grouped_layers), 'layer')}")
        if self.weights:
            changes.append(f"{self.weights} weights")
        line = f"{', '.join(changes)}: {self.snr_db[1] - self.snr_db[0]:+.0f} dB over plain int8"
        costs = [f"{share:+.0%} {figure}" for figure, share in self.growth.items() if abs(share) >= 0.005]
        if costs:
            return f"{line}, for {', '.join(costs)}"
        return f"{line}, at no cost" if self.growth else line


@dataclass
class TriedBuild:
    """Its accuracy is the simulator's, on the calibration samples that judge."""

    figures: Figures
    snr_db: float
    top1_agreement: float | None
    keeps_floor: bool  # with the margin
    meets_budgets: bool
    is_chosen: bool


@dataclass
class Search:
    figure: str  # "flash", "cycles" or "sram"
    fitted_on: int
    judged_on: int
    builds: list[TriedBuild]
    shortfalls: dict[str, str]  # for each budget's flag that is missed: what would meet it

    @property
    def method(self) -> str:
        return (
            f"The least {self.figure.replace('sram', 'SRAM')} of {len(self.builds)} builds, "
            f"fitted on {self.fitted_on:,} calibration samples and judged on {self.judged_on:,} others."
        )
