"""The flags of `compile` and `report`, in the groups in which --help shows them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from armc.core.errors import UsageError
from armc.core.settings import read_settings
from armc.options import parse_count, parse_percent
from armc.targets.vela import STOCK_CONFIG

PATH = click.Path(path_type=Path, readable=False)


def _flag(names: str, metavar: str, explanation: str, **settings: Any) -> click.Option:
    """`names` are its spellings, and last its keyword if that differs. One with no `metavar` is a switch."""
    if not metavar:
        return click.Option(names.split(), help=explanation, is_flag=True, **settings)
    if metavar in ("FILE", "DIR", "PATH"):
        settings.setdefault("type", PATH)
    return click.Option(names.split(), metavar=metavar, help=explanation, **settings)


def _by_name(context: click.Context, flag: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    """The command line overrides the settings file for the names that it gives, and for no other."""
    in_settings = (context.default_map or {}).get(str(flag.name), ())
    return _pairs(flag, in_settings) | _pairs(flag, values)


def _pairs(flag: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values:
        name, _equals, setting = (part.strip() for part in value.partition("="))
        if not name or not setting or name in pairs:
            raise UsageError(f"{flag.opts[0]} takes {flag.metavar}, once for each name, not {' '.join(values)}")
        pairs[name] = setting
    return pairs


def _pairs_flag(names: str, metavar: str, explanation: str) -> click.Option:
    return _flag(names, metavar, explanation, multiple=True, callback=_by_name)


def _load_settings(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path:
        program = context.find_root().command
        assert isinstance(program, click.Group)
        sharing_the_file = [program.commands["compile"], program.commands["report"]]
        context.default_map = read_settings(path, context.command, sharing_the_file, ("-", STOCK_CONFIG))
    return path


def _remember_verbose(context: click.Context, _: click.Parameter, value: bool) -> bool:
    """-v may stand before the command's name or after it."""
    context.obj["verbose"] |= value
    return bool(context.obj["verbose"])


VERBOSE = _flag(
    "-v --verbose",
    "",
    "Show the report's details, tracebacks, and what libraries and the model print.",
    callback=_remember_verbose,
)

_BOARD = _flag(
    "--board",
    "NAME",
    "A board from `armc boards`, a .toml file of your own, or a .cbuild-mlops.yml. It sets the target, the clocks "
    "and the memories, and the program has to fit them.",
    type=PATH,
)

_TARGET = [
    _BOARD,
    _flag("-t --target", "NAME", "The NPU or core, from `armc targets`. [default: the board's]"),
    _flag("--int int8", "", "Quantize to 8 bits, and to 16 only where accuracy needs it."),
    _flag("--int16", "", "Quantize every activation to 16 bits. Weights stay in 8."),
    _flag("-o --output", "FILE", "The program to write. [default: MODEL.pte]"),
]

_SAMPLES = [
    _flag(
        "--calibration",
        "PATH",
        "Real inputs, from which armc learns each tensor's range: arrays, pictures, sound or CSV logs, as a file, "
        "a folder or a zip. Subfolders are classes. Repeat it for each recording of a model with state.",
        multiple=True,
    ),
    _flag("--test-inputs", "PATH", "Other samples, on which the report measures accuracy."),
    _flag(
        "--inputs",
        "SHAPE",
        "The shape of each input, such as 1x3x224x224 or 1x16:int64, for a model file that has no example. "
        "ONNX and .tflite also take NAME=SHAPE, and NAME=NUMBER to make a scalar input a constant.",
        multiple=True,
    ),
    _flag("--weights", "FILE", "Trained weights for a Python model: a state dict, safetensors or Lightning file."),
]

_INTERFACE = [
    _pairs_flag(
        "--input-format",
        "NAME=SPEC",
        "The bytes that firmware passes in, such as image=uint8,nhwc,mean=0.5,std=0.25 for a camera, or "
        "pcm=int16,rate=16000 for a microphone. For CSV samples: x=columns=ax:ay:az,label=activity,hop=16.",
    ),
    _pairs_flag("--output-format", "NAME=SPEC", "The bytes that it gets back, such as output_0=int8."),
    _flag("--int-io", "", "Exchange every float input and output as integers."),
    _flag("--nhwc-io", "", "Exchange every input and output of four axes with its channels last."),
    _pairs_flag("--state", "IN=OUT", "Feed an output back to an input inside the program, such as h=1."),
    _pairs_flag(
        "--stream",
        "IN=AXIS:STEP",
        "Take STEP new frames along that axis of an input in each call, and keep what is needed as state.",
    ),
    _flag("--fold-quantize/--no-fold-quantize", "", "Keep state in float between calls.", default=True),
]

_PROGRAM_FILES = [
    _flag("--firmware", "DIR", "Write the program as plain C that needs no runtime, with a self-test."),
    _flag("--header header_path", "FILE", "Write the .pte as an array in a C header, for ExecuTorch's runtime."),
    _flag("--header-name", "SYMBOL", "The prefix of the C names in --firmware, or the array's name in --header."),
    _flag("--header-section", "NAME", "The linker section of the weights in either."),
]

_COMPILED_FILES = [
    _flag("--tflite", "FILE", "Write a _vela.tflite for TFLite Micro too. It implies --int and --int-io."),
    _flag("--bundle bundle_path", "FILE", "Write the .pte with test cases, for ExecuTorch's runner to check a board."),
    _flag("--strip", "", "Save flash by leaving out the figures that `armc report` reads from the .pte."),
    _flag("--intermediates", "DIR", "Keep each stage's graph, and the TOSA that Vela was given."),
]

_REPORT = [
    _flag("--json json_path", "FILE", "Write the report as JSON; - is standard output."),
    _flag("--html html_path", "FILE", "Write the report as a page; - is standard output."),
    _flag("--against", "OLD.pte", "Show what changed since an older program.", type=PATH),
]

_GATES = [
    _flag("--require-full-delegation", "", "No operator may be left to the CPU's general kernels."),
    _flag("--max-sram", "SIZE", "The most SRAM, such as 512K."),
    _flag("--max-dram", "SIZE", "The most external RAM."),
    _flag("--max-flash", "SIZE", "The most flash, such as 1.5M."),
    _flag("--max-cycles", "N", "The most estimated cycles for a call, such as 2M.", type=parse_count),
    _flag("--min-snr", "DB", "The least signal-to-noise ratio of any output, against the float model.", type=float),
    _flag("--max-drop", "POINTS", "The most top-1, or Metric, that may be lost. It needs labels.", type=float),
    _flag(
        "--min-agreement",
        "PERCENT",
        "How often the program must choose the float model's class. It needs no labels.",
        type=parse_percent,
    ),
    _flag("--max-growth", "PERCENT", "The most that cycles or memory may grow since --against.", type=parse_percent),
    _flag("--strict", "", "There may be no warning."),
]

_ACCURACY = [
    _flag(
        "--minimize --minimise",
        "FIGURE",
        "Spend spare accuracy on less flash, cycles or sram, down to --min-snr, --max-drop or --min-agreement.",
    ),
    _flag("--save-plan", "FILE", "Write what --minimize decided."),
    _flag("--plan", "FILE", "Build from those decisions, with no search."),
    _flag("--explain-error", "", "Rank the layers by the error that each adds."),
    _flag("--int16-layer", "PATTERN", "Give these layers 16-bit activations, such as 'features.0*'.", multiple=True),
    _flag("--cpu-layer", "PATTERN", "Keep these layers on the CPU, in float.", multiple=True),
    _flag("--verify/--no-verify", "", "Do not run the program on this PC to measure its accuracy.", default=True),
    _flag("--verify-samples", "N", "Measure it on N samples. [default: as many as take a few seconds]", type=int),
]

# Vela's own flags have underscores, so both spellings work.
_NPU = [
    _flag("--cpu", "CORE", "The Cortex-M beside the NPU, such as cortex-m55, or none."),
    _flag(
        "--config",
        "INI",
        f"The chip vendor's configuration file for Vela. [default: {STOCK_CONFIG}]",
        type=click.Path(readable=False),
    ),
    _flag("--system-config --system_config", "NAME", "The system in that file, which sets clocks and memories."),
    _flag("--memory-mode --memory_mode", "NAME", "The memory mode in that file, which says where weights lie."),
    _flag("--optimise --optimize", "GOAL", "Performance, or Size for the least SRAM.", default="Performance"),
    _flag("--arena-cache-size --arena_cache_size", "SIZE", "The SRAM that Vela should aim to use."),
]

_GENERAL = [
    _flag(
        "--settings",
        "FILE",
        "Read flags from a TOML file. Those on the command line win.",
        is_eager=True,
        callback=_load_settings,
    ),
    VERBOSE,
]

COMPILE = {
    "What to compile for": _TARGET,
    "Samples": _SAMPLES,
    "Inputs, outputs and state": _INTERFACE,
    "Other files to write": _PROGRAM_FILES + _COMPILED_FILES,
    "The report": _REPORT,
    "Limits, which armc builds to meet. One that is missed gives exit status 3": _GATES,
    "Accuracy": _ACCURACY,
    "The system around an Ethos-U": _NPU,
    "General": _GENERAL,
}

REPORT = {
    "The report": _REPORT,
    "Limits. One that is missed gives exit status 3": [_BOARD, *_GATES],
    "Files to write": _PROGRAM_FILES,
    "General": _GENERAL,
}
