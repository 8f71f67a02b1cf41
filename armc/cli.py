"""The `armc` command."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from rich.table import Table
from rich.text import Text

from armc import api, native
from armc.core import files
from armc.core.errors import ArmcError, UsageError, first_line
from armc.core.remarks import Remarks
from armc.core.settings import read_settings
from armc.core.version import VERSION
from armc.firmware import header, project, syntax
from armc.frontend.locate import ModelFile
from armc.options import parse_count
from armc.pte import reader
from armc.pte.bundle import TestVectors
from armc.report import terminal, words
from armc.report.console import console_for, say, working
from armc.report.model import Report
from armc.report.page import html_page
from armc.targets import TARGETS, find_target
from armc.targets.vela import STOCK_CONFIG

F = TypeVar("F", bound=Callable[..., Any])
FAILED, WRONG_USAGE, GATE_FAILED, INTERRUPTED = 1, 2, 3, 130
FILE = click.Path(path_type=Path, readable=False)


def _pairs(_: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    pairs = {name.strip(): rest.strip() for name, _, rest in (value.partition("=") for value in values)}
    if not all(pairs) or not all(pairs.values()) or len(pairs) < len(values):
        raise UsageError(f"{option.opts[0]} takes {option.metavar}, once for each name, not {' '.join(values)}")
    return pairs


def _percent(text: str) -> float:
    return float(text.removesuffix("%"))


def _vela_option(name: str, **settings: Any) -> Callable[[F], F]:
    return click.option(name, "--" + name[2:].replace("-", "_"), **settings)


def _verbose(command: F) -> F:
    def remember(context: click.Context, _: click.Parameter, value: bool) -> bool:
        context.obj["verbose"] |= value
        return bool(context.obj["verbose"])

    return click.option(
        "-v", "--verbose", is_flag=True, callback=remember, help="Show libraries' output and tracebacks."
    )(command)


def _load_settings(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path:
        context.default_map = read_settings(
            path, context.command, (compile_command, report_command), ("-", STOCK_CONFIG)
        )
    return path


def _report_options(command: F) -> F:
    options = [
        click.option("--json", "json_path", type=FILE, help="Write the report as JSON; - is standard output."),
        click.option("--html", "html_path", type=FILE, help="Write the report as a page; - is standard output."),
        click.option("--firmware", type=FILE, metavar="DIR", help="Write the program as plain C, with no runtime."),
        click.option("--header", "header_path", type=FILE, help="Write the program as a C header."),
        click.option("--header-name", metavar="SYMBOL", help="The prefix in --firmware, or the header's array."),
        click.option("--header-section", metavar="NAME", help="The linker section of their constants."),
        click.option("--require-full-delegation", is_flag=True, help="Gate: no operator is left on the CPU."),
        click.option("--max-sram", metavar="SIZE", help="Gate, such as 512K. compile also schedules to meet it."),
        click.option("--max-dram", metavar="SIZE", help="Gate."),
        click.option("--max-flash", metavar="SIZE", help="Gate."),
        click.option("--max-cycles", metavar="N", type=parse_count, help="Gate on the NPU's estimated cycles."),
        click.option("--min-snr", metavar="DB", type=float, help="Gate on the worst output's signal-to-noise ratio."),
        click.option("--max-drop", metavar="POINTS", type=float, help="Gate on the loss of top-1, or of Metric."),
        click.option("--min-agreement", metavar="PERCENT", type=_percent, help="Gate on top-1 agreement."),
        click.option("--against", type=FILE, metavar="OLD.pte", help="Show what changed since an older program."),
        click.option(
            "--max-growth", metavar="PERCENT", type=_percent, help="Gate on cycles and memory, with --against."
        ),
        click.option("--strict", is_flag=True, help="Gate: there is no warning."),
        click.option("--settings", type=FILE, is_eager=True, callback=_load_settings, help="Flags from a TOML file."),
        _verbose,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="armc")
@_verbose
def main(verbose: bool) -> None:
    """Compile PyTorch models to ExecuTorch programs for Arm's Ethos-U NPUs and Cortex-M cores.

    \b
      armc compile model.py --target ethos-u55-128 --int
      armc report model.pte

    Exit status: 0 done, 1 could not compile or read, 2 wrong usage, 3 a gate failed.
    """


@main.command("compile", short_help="Compile a model to a .pte, and report on it.")
@click.argument("model")
@click.option("-t", "--target", required=True, metavar="T", help="A name from `armc targets`.")
@click.option("-o", "--output", type=FILE, help="The .pte to write. [default: MODEL.pte]")
@click.option("--int", "int8", is_flag=True, help="Quantize to int8.")
@click.option("--int16", is_flag=True, help="Quantize to int8 weights and int16 activations.")
@click.option("--calibration", type=FILE, multiple=True, help="Arrays, pictures or sound: a file, folder or zip.")
@click.option("--test-inputs", type=FILE, help="Samples for verification, in the same forms.")
@click.option("--inputs", metavar="SHAPE", multiple=True, help="Such as 1x3x224x224 or 1x16:int64; one for each input.")
@click.option("--fold-quantize/--no-fold-quantize", default=True, help="Store state quantized. [default: on]")
@click.option(
    "--state", metavar="IN=OUT", multiple=True, callback=_pairs, help="Make an input and an output one buffer."
)
@click.option(
    "--input-format",
    metavar="NAME=SPEC",
    multiple=True,
    callback=_pairs,
    help="Such as x=uint8,nhwc,mean=0.5,std=0.25.",
)
@click.option(
    "--output-format", metavar="NAME=SPEC", multiple=True, callback=_pairs, help="Such as output_0=int8,nhwc."
)
@click.option("--int-io", is_flag=True, help="Every float input and output is quantized.")
@click.option("--nhwc-io", is_flag=True, help="Every 4-D input and output is NHWC.")
@click.option("--int16-layer", metavar="PATTERN", multiple=True, help="Give these modules int16 activations.")
@click.option("--cpu-layer", metavar="PATTERN", multiple=True, help="Keep these modules on the CPU, in float.")
@click.option("--cpu", metavar="CORE", help="The Cortex-M beside the NPU, or none.")
@click.option(
    "--config",
    type=click.Path(readable=False),
    metavar="INI",
    help=f"Vela's configuration file. [default: {STOCK_CONFIG}]",
)
@_vela_option("--system-config", metavar="NAME", help="A system in that file.")
@_vela_option("--memory-mode", metavar="NAME", help="A memory mode in that file.")
@click.option("--optimise", "--optimize", metavar="GOAL", default="Performance", help="Performance or Size.")
@_vela_option("--arena-cache-size", metavar="SIZE", help="Vela's goal for scratch, or its limit on fast scratch.")
@click.option(
    "--minimize", "--minimise", metavar="FIGURE", help="Trade accuracy, down to a floor, for flash, cycles or sram."
)
@click.option("--save-plan", type=FILE, help="Write what --minimize decided.")
@click.option("--plan", type=FILE, help="Build from those decisions, with no search.")
@click.option("--intermediates", type=FILE, metavar="DIR", help="Keep each stage's graph, and each delegate's TOSA.")
@click.option("--verify/--no-verify", default=True, help="Run the result on the host. [default: on]")
@click.option("--verify-samples", metavar="N", type=int, help="[default: as many as take a few seconds]")
@click.option("--explain-error", is_flag=True, help="Rank the layers by the error that each adds.")
@click.option("--bundle", "bundle_path", type=FILE, help="Write a BundledProgram with test vectors.")
@click.option("--strip", is_flag=True, help="Leave the report's record out of the .pte.")
@_report_options
def compile_command(
    model: str,
    output: Path | None,
    calibration: Sequence[Path],
    test_inputs: Path | None,
    inputs: Sequence[str],
    bundle_path: Path | None,
    save_plan: Path | None,
    against: Path | None,
    settings: Path | None,
    verbose: bool,
    **given: Any,
) -> int:
    """Compile MODEL: a .py file (or file.py:NAME), a .pt2 from torch.export, or a .pt with a whole module."""
    views = _Views.take(given)
    origin = click.get_current_context().get_parameter_source
    for flag, other, off in (("int8", "int16", False), ("plan", "minimize", None), ("minimize", "plan", None)):
        if origin(flag) is ParameterSource.COMMANDLINE and origin(other) is ParameterSource.DEFAULT_MAP:
            given[other] = off
    given["plan"] = given["plan"] and given["plan"].absolute()  # the model's own code may change the folder
    options, gates = api.split_options(**given)
    if save_plan and not (options.minimize or options.plan):
        raise UsageError("--save-plan writes what --minimize decides: add that flag")
    source = ModelFile.parse(model)
    source.check(options, inputs)
    if (bundle_path or views.firmware) and not options.verify:
        options = replace(options, verify=True, verify_samples=1)  # their expected outputs come from a run
    output = output or Path(f"{source.path.stem}.pte")
    read = [source.path, *calibration, test_inputs, Path(given["config"] or STOCK_CONFIG), against, settings]
    files.check_outputs([output, bundle_path, save_plan, *views.paths], [*read, given["plan"]], views.folders)
    older = api.read_older(against, gates)

    with working(verbose=verbose) as progress, native.helpers(warm=2 * bool(options.vela)):
        progress("load")
        gc.disable()  # importing torch makes a great many objects, and no garbage
        from armc.core.torch_private import load_export
        from armc.frontend.model import load_model

        importlib.import_module("armc.pipeline.driver")
        load_export()

        loaded = load_model(source.path, source.name, inputs)
        loaded.use_sample_files(calibration, test_inputs)
        gc.freeze()
        gc.enable()
        counter = progress.counter(logged=options.scores_every_sample)
        with contextlib.chdir("."):  # the model's own code may change it
            shown = replace(options, progress=progress, counter=counter, trial=progress.trial)
            program = api.build(loaded, shown, gates, older)

    written = {output: program.data}
    if options.resolved_target.backend == "TOSABackend" and not files.is_device(output):
        suffixes = [".tosa"] if len(program.tosa) == 1 else [f".{n}.tosa" for n in range(len(program.tosa))]
        written |= {output.with_suffix(suffix): tosa for suffix, tosa in zip(suffixes, program.tosa, strict=True)}
    if save_plan and program.plan:
        written[save_plan] = program.plan.encode()
    if bundle_path:
        written[bundle_path] = program.bundle()
        vectors = program.test_vectors
        program.report.notes.append(
            f"{bundle_path} has {words.plural(len(vectors.cases), 'test case')}; "
            f"run it with ET_ATOL={vectors.tolerance:.3g} and ET_RTOL=0"
        )
    return views.show(program.report, program.data, output, written, program.test_vectors)


@main.command("report", short_help="Report on any .pte, from the file alone.")
@click.argument("program", type=FILE)
@_report_options
def report_command(program: Path, against: Path | None, settings: Path | None, verbose: bool, **given: Any) -> int:
    """Report on PROGRAM, whoever compiled it."""
    views = _Views.take(given)
    files.check_outputs(views.paths, [program, against, settings], views.folders)
    report = api.read_report(program, against=against, **given)
    return views.show(report, reader.load(program) if views.header_path or views.firmware else b"", program, {})


@main.command("run", short_help="Execute a .pte on the host.")
@click.argument("program", type=FILE)
@click.option("-i", "--input", "inputs", type=FILE, multiple=True, help="One file for each input, or one .npz for all.")
@click.argument("more_inputs", type=FILE, nargs=-1, metavar="")
@click.option("-m", "--method", "methods", metavar="NAME", multiple=True, help="Repeat it to call several in turn.")
@click.option("-o", "--output", type=FILE, help="Write the outputs, by name, to this .npz.")
@click.option("--intermediates", type=FILE, metavar="DIR", help="For VGF: where compile kept the delegates' TOSA.")
@_verbose
def run_command(
    program: Path,
    inputs: Sequence[Path],
    more_inputs: Sequence[Path],
    methods: Sequence[str],
    output: Path | None,
    intermediates: Path | None,
    verbose: bool,
) -> int:
    """Execute PROGRAM, whoever compiled it. A file may stack many samples."""
    import numpy as np

    files.check_outputs([output], [program, *inputs, *more_inputs])
    api.read_report(program)  # a damaged file fails here, before torch is imported
    remarks = Remarks()
    with working(verbose=verbose):
        from armc.pipeline.running import run_file

        results = run_file(program, methods, [*inputs, *more_inputs], intermediates, remarks)
    _say_all({"note": remarks.notes, "warning": remarks.warnings})
    if output:
        files.write_whole({output: files.npz(results)})
    for name, values in results.items():
        shown = np.array2string(values.ravel(), precision=4, threshold=12, max_line_width=10**6)
        click.echo(words.printable(f"{name}  {values.dtype}  {words.shape(values.shape)}  {shown}"))
    return 0


@main.command("targets")
def targets_command() -> int:
    """List what armc can compile for."""
    rows = [(t.name, t.summary, t.npu.memory_mode if t.npu else "") for t in TARGETS]
    return _print_table(("target", "what it is", "memory mode"), rows)


@main.command("ops")
@click.option("-t", "--target", required=True, metavar="T", help="A name from `armc targets`.")
@_verbose
def ops_command(target: str, verbose: bool) -> int:
    """List the operators that a target takes, with their limits."""
    machine = find_target(target)
    with working(verbose=verbose):
        from armc.pipeline.catalog import operator_rows

    rows = [
        (first, Text.assemble(names, (f"\n  ({limits})" if limits else "", "dim")))
        for first, names, limits in operator_rows(machine)
    ]
    return _print_table(("kernel", "serves") if machine.core else ("family", "operators (and their limits)"), rows)


def _say_all(messages: dict[str, list[str]]) -> None:
    for kind, texts in messages.items():
        for text in texts:
            say(kind, text)


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> int:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for at, title in enumerate(titles):
        table.add_column(title, overflow="fold", style="cyan" if at == 0 else None)
    for row in rows:
        table.add_row(*row)
    console_for(sys.stdout).print(table)
    return 0


@dataclass
class _Views:
    """The forms in which `compile` and `report` give a report, and the program."""

    json_path: Path | None
    html_path: Path | None
    firmware: Path | None
    header_path: Path | None
    header_name: str | None
    header_section: str | None

    @staticmethod
    def take(given: dict[str, Any]) -> "_Views":
        views = _Views(*(given.pop(each.name) for each in fields(_Views)))
        syntax.check_names(views.header_name, views.header_section)
        if (views.header_name or views.header_section) and not (views.header_path or views.firmware):
            raise UsageError("--header-name and --header-section need --header FILE.h or --firmware DIR")
        if views.firmware == files.STANDARD_OUTPUT:
            raise UsageError("--firmware writes several files, so it takes a folder")
        given["as_firmware"] = bool(views.firmware)
        return views

    @property
    def prefix(self) -> str:
        """Beside a header, the name is that of its array."""
        return (self.header_name or "").removesuffix("_pte" if self.header_path else "") or "model"

    @property
    def folders(self) -> list[Path]:
        return project.folders_in(self.firmware) if self.firmware else []

    @property
    def paths(self) -> list[Path | None]:
        sources = project.paths_in(self.firmware, self.prefix).values() if self.firmware else ()
        return [self.json_path, self.html_path, self.header_path, *sources]

    def show(
        self, report: Report, data: bytes, program: Path, written: dict[Path, bytes], vectors: TestVectors | None = None
    ) -> int:
        if self.firmware:
            written |= project.files_of(
                data, report, self.firmware, self.prefix, self.header_section, vectors, report.notes.append
            )
        texts = {}
        if self.json_path:
            texts[self.json_path] = report.to_json()
        if self.html_path:
            texts[self.html_path] = html_page(report, program.name)
        if self.header_path:
            name = self.header_name or syntax.identifier(self.header_path.stem).removesuffix("_pte") + "_pte"
            texts[self.header_path] = header.c_header(data, report, name, self.header_section)
        piped = texts.pop(files.STANDARD_OUTPUT, None)
        files.write_whole(written | {path: text.encode(errors="replace") for path, text in texts.items()}, self.folders)
        sys.stdout.write(piped or terminal.render(report, str(program), console_for(sys.stdout)))
        sys.stdout.flush()
        failures = [f"{gate.flag}: {gate.message}" for gate in report.gates if not gate.passed]
        _say_all({"note": report.notes, "warning": report.warnings, "gate failed": failures})
        return GATE_FAILED if failures else 0


def status_of(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and turn whatever goes wrong into a few lines and an exit status."""
    settings = {"verbose": False}
    try:
        return int(main.main(arguments, "armc", standalone_mode=False, obj=settings) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        say("error", "interrupted; older outputs are as they were")
        return INTERRUPTED
    except BrokenPipeError:
        return FAILED
    except Exception as error:
        if settings["verbose"]:
            traceback.print_exception(error)
        known = isinstance(error, (ArmcError, OSError, MemoryError))
        say(
            "error",
            str(error) or "out of memory" if known else f"internal error: {type(error).__name__}: {first_line(error)}",
        )
        return WRONG_USAGE if isinstance(error, UsageError) else FAILED


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # on a busy machine, torch's waiting threads starve the working one
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    status = status_of()
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
    except OSError:
        status = status or FAILED
    os._exit(status)  # tearing torch down takes most of a second, and frees nothing that the system would not
