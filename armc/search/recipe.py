"""The decisions of a search, as one value."""

from dataclasses import dataclass, field


@dataclass
class LayerRecipe:
    step: float = 0.0  # the median over its channels, each of which gets a step by its sensitivity
    removed: list[int] = field(default_factory=list)
    sparse: bool = False


@dataclass
class RowTiles:
    until: str  # the first stage, up to this tensor, runs on one tile of rows after the other
    count: int


@dataclass
class Recipe:
    """Layers and tensors go by their nodes' names."""

    fitted: bool = False  # whether weights are fitted to the samples, and not only rounded
    compensated: bool = False  # whether rounded weights make up for each other, which fitted ones always do
    int16: list[str] = field(default_factory=list)
    int8: list[str] = field(default_factory=list)  # tensors that would have 16 bits by default
    groups: dict[str, list[int]] = field(default_factory=dict)  # where a layer's sorted channels are cut
    cpu: list[str] = field(default_factory=list)
    plain_forms: bool = False
    fast_decoder: bool | None = None
    sram_limit: int | None = None  # of the schedule
    scratch_goal: int | None = None  # which the schedule keeps to if that is cheap
    bands: RowTiles | None = None  # the name is part of the format of saved plans
    layers: dict[str, LayerRecipe] = field(default_factory=dict)

    @property
    def numerics(self) -> str:
        """The same for recipes that give the same results."""
        return repr((self.fitted, self.compensated, self.int16, self.int8, self.cpu, self.layers))
