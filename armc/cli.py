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
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from click.core import ParameterSource
from rich.text import Text

from armc import api, native
from armc.commands import flags
from armc.commands.flags import PATH, VERBOSE
from armc.commands.grouped_help import GroupedCommand
from armc.commands.outputs import Outputs
from armc.core import files
from armc.core.errors import ArmcError, UsageError, first_line
from armc.core.remarks import Remarks
from armc.core.version import VERSION
from armc.core.words import plural, printable
from armc.frontend.locate import ModelFile
from armc.options import Options
from armc.pte import reader
from armc.report import board_views, words
from armc.report.console import print_table, say, working
from armc.targets import TARGETS, board_files, find_target
from armc.targets.vela import STOCK_CONFIG

DONE, FAILED, WRONG_USAGE, GATE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


@click.group(params=[VERBOSE], context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="armc")
def main(verbose: bool) -> None:
    """Compile neural networks for Arm's Ethos-U NPUs and Cortex-M cores.

    \b
      armc compile model.py --target ethos-u55-128 --int
      armc report model.pte

    Exit status: 0 done, 1 could not compile or read, 2 wrong usage, 3 a limit was missed.
    """


@main.command("compile", cls=GroupedCommand, flags=flags.COMPILE, short_help="Compile a model, and report on it.")
@click.argument("model")
def compile_command(
    model: str,
    output: Path | None,
    calibration: Sequence[Path],
    test_inputs: Path | None,
    inputs: Sequence[str],
    weights: Path | None,
    tflite: Path | None,
    bundle_path: Path | None,
    save_plan: Path | None,
    against: Path | None,
    settings: Path | None,
    **given: Any,
) -> int:
    """Compile MODEL to an ExecuTorch program, run that on this PC, and report on it.

    MODEL is an .onnx or .tflite file, a .pt2 from torch.export, a .pt with a whole module, a class with --weights,
    as in "net.py:Net(classes=4)", or a Python file that defines:

    \b
      ModelUnderTest = MyNetwork()                # a torch.nn.Module, with its trained weights
      ModelInputs = (torch.rand(1, 3, 96, 96),)   # an example of its inputs

    For an NPU, with a folder of pictures as samples; and as plain C for a core with no NPU:

    \b
      armc compile model.py -t ethos-u55-128 --int --calibration photos
      armc compile model.py -t cortex-m4 --int --calibration samples.npy --firmware c
    """
    outputs = Outputs.take_from(given)
    _overrule_settings_file(given)
    if given["plan"]:
        given["plan"] = given["plan"].absolute()  # the model's own code may change the folder
    options, gates = api.split_options(**given, as_tflite=tflite is not None)
    if save_plan and not options.follows_a_search:
        raise UsageError("--save-plan writes what --minimize decides: add that flag")
    source = ModelFile.parse(model)
    source.check(options, inputs)
    if bundle_path and not options.verify:
        # Its expected outputs come from a run. One sample serves for that, but is too few for a gate to judge.
        options = replace(options, verify=True, verify_samples=options.verify_samples if gates.has_floor else 1)
    output = output or Path(f"{source.path.stem}.pte")
    files.check_outputs(
        [output, tflite, bundle_path, save_plan, *outputs.paths],
        [
            source.path,
            weights,
            *calibration,
            test_inputs,
            Path(given["config"] or STOCK_CONFIG),
            against,
            settings,
            given["board"],
            given["plan"],
        ],
        outputs.folders,
    )
    older = api.read_older(against, gates)

    with working(verbose=outputs.verbose) as progress, native.helpers(warm=2 if options.vela else 0):
        progress("load")
        with _without_garbage_collection():
            import torch

            from armc.core.torch_private import load_export
            from armc.frontend.model import load_model

            importlib.import_module("armc.pipeline.driver")
            load_export()
            torch.set_num_threads(1)  # samples that the model file computes would depend on the machine's cores
            loaded = load_model(source.path, source.name, inputs, weights)
            loaded.use_sample_files(calibration, test_inputs)
        counter = progress.counter(logged=options.scores_every_sample)
        options = replace(options, progress=progress, counter=counter, trial=progress.trial)
        with contextlib.chdir("."):  # the model's own code may change it
            program = api.build(loaded, options, gates, older)

    written = {output: program.data} | _tosa_files(program, output, options)
    if tflite and program.tflite:
        written[tflite] = program.tflite
    if save_plan and program.plan:
        written[save_plan] = program.plan.encode()
    if bundle_path:
        written[bundle_path] = program.bundle()
        cases, tolerance = program.test_vectors.cases, program.test_vectors.tolerance
        program.report.notes.append(
            f"{bundle_path} has {plural(len(cases), 'test case')}; run it with ET_ATOL={tolerance:.3g} and ET_RTOL=0"
        )
    outputs.write(program.report, program.data, output, written)
    return GATE_FAILED if program.report.failed_gates else DONE


def _overrule_settings_file(given: dict[str, Any]) -> None:
    """A flag on the command line also switches off the file's flag that would contradict it."""
    origin = click.get_current_context().get_parameter_source
    for flag, rival, off in (("int8", "int16", False), ("plan", "minimize", None), ("minimize", "plan", None)):
        if origin(flag) is ParameterSource.COMMANDLINE and origin(rival) is ParameterSource.DEFAULT_MAP:
            given[rival] = off


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing torch makes a great many objects and no garbage, so later collections need not walk them either."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def _tosa_files(program: api.Program, output: Path, options: Options) -> dict[Path, bytes]:
    if options.resolved_target.backend != "TOSABackend" or files.is_device(output):
        return {}
    if len(program.tosa) == 1:
        return {output.with_suffix(".tosa"): program.tosa[0]}
    return {output.with_suffix(f".{number}.tosa"): graph for number, graph in enumerate(program.tosa)}


@main.command("report", cls=GroupedCommand, flags=flags.REPORT, short_help="Report on a program, from the file alone.")
@click.argument("program", type=PATH)
def report_command(program: Path, against: Path | None, settings: Path | None, **given: Any) -> int:
    """Report on PROGRAM, whoever compiled it."""
    outputs = Outputs.take_from(given)
    files.check_outputs(outputs.paths, [program, against, settings, given["board"]], outputs.folders)
    report = api.read_report(program, against=against, **given)
    outputs.write(report, reader.load(program), program, {})
    return GATE_FAILED if report.failed_gates else DONE


@main.command("run", params=[VERBOSE], short_help="Execute a program on this PC.")
@click.argument("program", type=PATH)
@click.option("-i", "--input", "inputs", type=PATH, multiple=True, help="Samples for each input, or one .npz for all.")
@click.argument("more_inputs", type=PATH, nargs=-1, metavar="")
@click.option("-m", "--method", "methods", metavar="NAME", multiple=True, help="Repeat it to call several in turn.")
@click.option("-o", "--output", type=PATH, help="Write the outputs, by name, to this .npz.")
@click.option("--intermediates", type=PATH, metavar="DIR", help="For VGF: where compile kept the delegates' TOSA.")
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
    files.check_outputs([output], [program, *inputs, *more_inputs])
    api.read_report(program)  # a damaged file fails here, before torch is imported
    remarks = Remarks()
    with working(verbose=verbose):
        from armc.verification.running import run_file

        results = run_file(program, methods, [*inputs, *more_inputs], intermediates, remarks)
    for note in remarks.notes:
        say("note", note)
    for warning in remarks.warnings:
        say("warning", warning)
    if output:
        files.write_whole({output: files.npz(results)})
    for name, values in results.items():
        shown = np.array2string(values.ravel(), precision=4, threshold=12, max_line_width=10**6)
        click.echo(printable(f"{name}  {values.dtype}  {words.shape(values.shape)}  {shown}"))
    return DONE


@main.command("targets")
def targets_command() -> int:
    """List what armc can compile for."""
    rows = [(target.name, target.summary, target.npu.memory_mode if target.npu else "") for target in TARGETS]
    print_table(("target", "what it is", "memory mode"), rows)
    return DONE


@main.command("boards")
@click.argument("name", required=False)
def boards_command(name: str | None) -> int:
    """List the boards that --board takes, or show the one named."""
    if name is None:
        rows = [board_views.summary(board_files.find_board(each)) for each in board_files.names()]
        print_table(("board", "target", "what it is"), rows)
    else:
        board = board_files.find_board(name)
        print_table(("board", printable(board.name)), board_views.details(board))
    return DONE


@main.command("ops", params=[VERBOSE])
@click.option("-t", "--target", required=True, metavar="NAME", help="A name from `armc targets`.")
def ops_command(target: str, verbose: bool) -> int:
    """List the operators that a target takes, with their limits."""
    machine = find_target(target)
    with working(verbose=verbose):
        from armc.pipeline.catalog import operator_rows

    rows = []
    for family, names, limits in operator_rows(machine):
        operators = Text(names)
        if limits:
            operators.append(f"\n  ({limits})", "dim")
        rows.append((family, operators))
    print_table(("kernel", "serves") if machine.core else ("family", "operators (and their limits)"), rows)
    return DONE


def status_of(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and turn whatever goes wrong into a few lines and an exit status."""
    settings = {"verbose": False}
    try:
        return int(main.main(arguments, "armc", standalone_mode=False, obj=settings) or DONE)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        say("error", "interrupted; no output is half written")
        return INTERRUPTED
    except BrokenPipeError:
        return FAILED
    except Exception as error:
        if settings["verbose"]:
            traceback.print_exception(error)
        say("error", _message_of(error))
        return WRONG_USAGE if isinstance(error, UsageError) else FAILED


def _message_of(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return str(error) or "out of memory"
    if isinstance(error, (ArmcError, OSError)):
        return str(error)
    return f"internal error: {type(error).__name__}: {first_line(error)}"


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # on a busy machine, torch's waiting threads starve the working one
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    status = status_of()
    atexit._run_exitfuncs()
    native.stop_for_good()
    try:
        sys.stdout.flush()
    except OSError:
        status = status or FAILED
    os._exit(status)  # tearing torch down takes most of a second, and frees nothing that the system would not
