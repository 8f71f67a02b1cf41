"""The report as typed data. Its JSON form has the same names, and `docs/report.schema.json` is made from it.

A figure that the file does not give is None.
"""

from dataclasses import dataclass, field

from armc.facts import typed
from armc.facts.accuracy import POOR_DB as POOR_DB
from armc.facts.accuracy import Accuracy
from armc.facts.accuracy import OutputAccuracy as OutputAccuracy
from armc.facts.accuracy import TaskScore as TaskScore
from armc.facts.board import OnBoard
from armc.facts.inputs import FileReading
from armc.facts.streams import RealTime, Stream
from armc.facts.trades import Search, Traded, Widened

SCHEMA_VERSION = 1
EXACT_DB = 200  # stands for no error at all, since JSON has no infinity


@dataclass
class Undelegated:
    """An operator of the model that runs on the CPU and was not meant to."""

    operator: str
    module: str
    source: str
    reason: str
    advice: str
    runs_on: str  # "portable" or "cmsis-nn"


@dataclass
class Layer:
    """The work of one operator of the model, with whatever was fused into it."""

    operator: str
    module: str
    source: str
    runs_on: str  # "npu", "delegate", "cmsis-nn" or "portable"
    reads: list[int]  # places in the list of layers
    npu_cycles: int | None = None
    sram_bytes: int | None = None  # of scratch, or on a Cortex-M of the arena, that is in use while it runs
    cpu_instructions: int | None = None
    bound: str | None = None  # what most of its NPU cycles go to: "MACs", "weight fetch", "memory" or "elementwise"
    floor_cycles: int | None = None  # its multiply-accumulates, over those that the NPU does in a cycle
    steps: list[int] = field(default_factory=list)  # the places of its calls among the method's steps
    cpu_cycles: int | None = None
    c_sram_bytes: int | None = None  # of the plain C's arena, that is in use while it runs

    @property
    def name(self) -> str:
        return self.module or self.source or self.operator

    def sram_bytes_for(self, as_firmware: bool) -> int | None:
        return self.c_sram_bytes if as_firmware and self.c_sram_bytes is not None else self.sram_bytes


@dataclass
class Port:
    name: str
    dtype: str
    shape: list[int]
    layout: str | None = None  # where it differs from the model's: "nhwc", or for a state such as "axes 0,2,1"
    scale: float | None = None
    zero_point: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    range: list[float] | None = None  # of an input: the least and the most that calibration saw, as stored
    files: FileReading | None = None  # how files of samples are read for an input
    pixels: str | None = None  # "bgr" or "rgb565", where an input is not red, green and blue
    classes: list[str] | None = None  # of an output, by the samples' folders or labels


@dataclass
class LayerError:
    """The signal-to-noise ratio of the outputs if this layer alone is quantized."""

    operator: str
    module: str
    source: str
    snr_db: float
    share: float  # of all the layers' noise
    advice: str  # the flag that names it, which is untried unless it is among the method's `advice`
    outlier_ratio: float | None = None  # set where a weight is many times the others


@dataclass
class Advice:
    """Further flags that armc compiled and verified the model with, and what came of it."""

    flags: str
    helps: bool
    snr_db: float
    task_score: float | None
    npu_cycles: int | None
    cpu_instructions: int | None
    sram_bytes: int | None
    undelegated_operators: int


@dataclass
class Setting:
    """The change to Vela's settings that saves most cycles, as measured on the same TOSA graphs."""

    flags: str
    npu_cycles: int  # with the waits for the weight decoder
    sram_bytes: int | None


@dataclass
class System:
    """Vela's settings, resolved."""

    accelerator: str
    config: str
    system_config: str
    memory_mode: str
    optimise: str
    arena_cache_size: int | None
    clock_hz: float
    weight_memory: str
    scratch_memory: str
    weight_port: str | None = None  # "axi0" or "axi1"


@dataclass
class Delegate:
    backend: str
    bytes: int
    scratch_bytes: int | None = None
    fast_scratch_bytes: int | None = None
    npu_cycles: int | None = None
    sha256: str | None = None
    tosa_sha256: str | None = None
    checked_inputs: int | None = None  # on which its command stream gave the very bytes of its TOSA graph
    decoder_wait_cycles: int | None = None  # which Vela's total leaves out
    floor_cycles: int | None = None
    cycles_by_use: dict[str, int] = field(default_factory=dict)  # under the names of a layer's bounds


@dataclass
class Branch:
    """A branch of a torch.cond, or the body of a torch.while_loop. Its costs are those of one pass, at the worst."""

    name: str  # "true", "false" or "loop"
    module: str
    source: str
    most_trips: int | None = None  # the most iterations of a loop, in calibration
    npu_cycles: int | None = None
    cpu_instructions: int | None = None


@dataclass
class MemoryUse:
    name: str  # "program", "arena", "state", "scratch" or "fast_scratch"; in C, "constants" and "code" for the first
    bytes: int | None
    memory: str | None  # "flash", "sram" or "dram"


@dataclass
class Memory:
    uses: list[MemoryUse]
    flash_bytes: int | None
    sram_bytes: int | None
    dram_bytes: int | None

    def bytes_in(self, memory: str) -> int | None:
        return {"flash": self.flash_bytes, "sram": self.sram_bytes, "dram": self.dram_bytes}[memory]


@dataclass
class Facts:
    """What only the compiler knows of a method. This is what the record stores."""

    name: str
    delegates: list[Delegate] = field(default_factory=list)
    delegated_operators: dict[str, int] | None = None
    undelegated_operators: list[Undelegated] | None = None
    layers: list[Layer] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    state: list[Port] = field(default_factory=list)
    rewrites: dict[str, int] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    layer_errors: list[LayerError] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    weights_sha256: str | None = None  # of the constants and initial state that lie outside its delegates
    is_least_sram: bool = False  # --max-sram could not be met, and this is the smallest schedule
    branches: list[Branch] = field(default_factory=list)  # each before those inside it
    repeated_weights: dict[str, int] = field(default_factory=dict)  # of each layer that an earlier delegate holds too
    best_setting: Setting | None = None
    stream: Stream | None = None
    widened: Widened | None = None  # of the whole program, so only the first method has it

    @property
    def ports(self) -> list[tuple[str, Port]]:
        """Each with its kind."""
        kinds = {"input": self.inputs, "output": self.outputs, "state": self.state}
        return [(kind, port) for kind, ports in kinds.items() for port in ports]


@dataclass(kw_only=True)
class MethodReport(Facts):
    fully_delegated: bool
    cpu_operators: dict[str, int]  # calls of each kernel that does the model's work
    edge_operators: dict[str, int]  # calls that only quantize, dequantize, cast or copy
    kernels: list[str]  # what the firmware must link
    memory: Memory
    arena_bytes: list[int]
    cpu_copy_bytes: int
    npu_cycles: int | None  # with branches, of the longest path, as are the other costs
    least_npu_cycles: int | None
    corrected_npu_cycles: int | None  # with the waits for the weight decoder
    floor_cycles: int | None
    npu_milliseconds: float | None
    cpu_instructions: int | None  # an estimate for the plain C, on a core of the program's family
    unestimated_kernels: dict[str, int]  # the calls that cpu_instructions leaves out
    real_time: RealTime | None = None
    cpu_cycles: int | None = None  # of the plain C, by Arm's timing tables and with no wait states
    pte_instructions: int | None = None  # of the .pte, on ExecuTorch's runtime with CMSIS-NN


@dataclass
class Gate:
    flag: str
    passed: bool
    limit: float | None
    value: float | None
    message: str


@dataclass
class Change:
    name: str
    old: float | None
    new: float | None
    method: str | None = None  # set where the program has several, for a figure that is one method's


@dataclass
class Comparison:
    """What `--against` found."""

    moved_to_cpu: list[str]
    moved_off_cpu: list[str]
    changes: list[Change]
    interface: list[str] = field(default_factory=list)  # what the firmware must follow


@dataclass
class Report:
    schema_version: int
    target: str | None
    precision: str | None  # "int8", "int16" or "float32"
    core_family: str | None  # the only one that its CMSIS-NN kernels are right for
    system: System | None
    versions: dict[str, str]
    program_bytes: int
    record_bytes: int | None
    memory: Memory  # of all the methods, with what they share counted once
    methods: list[MethodReport]
    warnings: list[str]
    traded: Traded | None = None  # by --minimize or --plan
    search: Search | None = None  # of this run's --minimize
    next_steps: dict[str, str] = field(default_factory=dict)  # of this run: for a failed gate's flag, what passes
    gates: list[Gate] = field(default_factory=list)
    comparison: Comparison | None = None
    firmware: Memory | None = None  # of the whole program as the C of --firmware, if it has that form
    notes: list[str] = field(default_factory=list)  # of what this run did with the samples
    board: OnBoard | None = None
    tflite: Memory | None = None  # of the program as the file of --tflite, if that was asked for

    @property
    def main(self) -> MethodReport:
        """The method that the stock runner runs."""
        return self.methods[0]

    def memory_for(self, as_firmware: bool) -> Memory:
        if as_firmware:
            return self.firmware or Memory([], None, None, None)
        return self.tflite or self.memory

    @property
    def failed_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if not gate.passed]

    @property
    def is_sound(self) -> bool:
        """Whether verification found no output poor or ruined."""
        return all(method.accuracy.is_sound for method in self.methods if method.accuracy)

    def to_json(self) -> str:
        return typed.dumps(self, indent=2) + "\n"
