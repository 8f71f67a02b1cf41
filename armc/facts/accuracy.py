"""What verification found, and the verdicts on it."""

from dataclasses import dataclass, field

POOR_DB = 20
_MOSTLY_EQUAL = 0.9


@dataclass
class OutputAccuracy:
    name: str
    snr_db: float
    max_error: float
    top1_agreement: float | None = None
    centred_snr_db: float | None = None  # with the output's mean taken out of the signal
    worst_sample_snr_db: float | None = None
    worst_sample: int | None = None
    worst_channel_snr_db: float | None = None
    worst_channel: int | None = None
    rows_in_common: float | None = None  # of those that topk chose. The other figures are of these alone.
    ruined: str | None = None  # which part is, although the pooled figure is good
    holds_integers: bool = False
    class_axis: int | None = None  # along which the agreement is taken
    median_sample_snr_db: float | None = None
    keeps_score: bool | None = None  # by the labels, if they score this output and are enough to tell

    @property
    def is_poor(self) -> bool:
        """Labels outrank decibels."""
        if self.keeps_score is not None:
            return not self.keeps_score
        # A class or a flag that tips over is far off by any ratio, and a few do in a sound program.
        if self.holds_integers and (self.top1_agreement or 0) >= _MOSTLY_EQUAL:
            return self.snr_db < POOR_DB / 2
        return self.snr_db < POOR_DB


@dataclass
class ClassScore:
    """Counts of the samples, or the pixels or frames, that have one label."""

    name: str
    samples: int
    float_model: int  # that it gets right
    program: int
    taken_for: dict[str, int] = field(default_factory=dict)  # the program's wrong answers, by class


@dataclass
class TaskScore:
    """Against the labels, as shares of 1."""

    metric: str  # "top-1", or "Metric" for the model file's own
    float_model: float
    program: float
    chance: float | None = None  # the float model's score if the labels were shuffled
    is_at_chance: bool = False  # the float model does no better than that, so the drop says nothing
    classes: list[ClassScore] = field(default_factory=list)

    @property
    def drop(self) -> float:
        """In points. Rounded, so that 8 of 800 samples is 1 and no hair more."""
        return round(100 * (self.float_model - self.program), 4)


@dataclass
class WorstSample:
    number: int
    snr_db: float  # of its worst output
    label: str | None = None
    float_model: str | None = None  # the class that it gives
    program: str | None = None
    file: str | None = None  # in the report of a compile alone: the program's record holds none of the user's paths

    @property
    def is_lost(self) -> bool:
        """Whether only the program gets it wrong."""
        return self.label == self.float_model != self.program


@dataclass
class Accuracy:
    samples: int
    available_samples: int
    source: str  # "test", "calibration" or "example"
    outputs: list[OutputAccuracy]
    task: TaskScore | None = None
    samples_by_branch: list[int] = field(default_factory=list)  # that took each of the method's branches
    # On which the program entered that branch more or less often than the float model.
    samples_astray_by_branch: list[int] = field(default_factory=list)
    worst_samples: list[WorstSample] = field(default_factory=list)

    @property
    def snr_db(self) -> float | None:
        return min((output.snr_db for output in self.outputs), default=None)

    @property
    def is_sound(self) -> bool:
        return not any(output.is_poor or output.ruined for output in self.outputs)
