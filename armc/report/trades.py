"""The report's part on --minimize: what was traded, which builds were tried, and the words for both."""

from collections.abc import Iterator
from dataclasses import dataclass, field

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
            if (old := self.before.of(figure)) and (new := self.after.of(figure)) != old:
                yield f"{old:,} > {new:,} {unit} ({new / old - 1:+.0%})"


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
