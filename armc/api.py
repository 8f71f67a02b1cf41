"""The Python API. The command line is a thin layer over it."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from armc.core import files
from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.facts.report import Report
from armc.firmware import project
from armc.firmware.header import c_header
from armc.firmware.translation import translate
from armc.options import Options
from armc.pte import bundle, reader
from armc.report import board_fit
from armc.report.comparison import compare
from armc.report.gates import Gates
from armc.report.reading import report_of
from armc.report.real_time import add_real_time
from armc.targets import find_target
from armc.targets.board import Board
from armc.targets.board_files import find_board

if TYPE_CHECKING:
    import torch

    from armc.frontend.model import Model
    from armc.verification.running import LoadedProgram

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Program:
    """A compiled model."""

    data: bytes = field(repr=False)  # the .pte
    report: Report = field(repr=False)
    tosa: list[bytes] = field(repr=False)  # each delegate's graph, in the order in which they run
    test_vectors: bundle.TestVectors = field(repr=False)
    plan: str | None = field(default=None, repr=False)  # with `minimize` or `plan`: the file of --save-plan
    tflite: bytes | None = field(default=None, repr=False)  # with `as_tflite=True`: the file of --tflite

    def save(self, path: FilePath) -> None:
        """Write the .pte, whole or not at all."""
        files.write_whole({Path(path): self.data})

    def header(self, name: str = "model", section: str | None = None) -> str:
        """The program as a C array, with its sizes and the parameters of its inputs and outputs."""
        return c_header(self.data, self.report, name, section)

    def save_firmware(self, folder: FilePath, name: str = "model", section: str | None = None) -> None:
        """Write the program as plain C, whole or not at all. Files of your own are never replaced."""
        from armc.verification.self_test_cases import firmware_files

        written = firmware_files(self.data, self.report, Path(folder), name, section, warnings.warn)
        files.write_whole(written, project.folders_in(Path(folder)))

    def bundle(self) -> bytes:
        """A BundledProgram whose expected outputs are those of verification."""
        if not self.test_vectors.cases:
            raise ArmcError("a bundle's expected outputs come from verification: compile with verify=True")
        return bundle.bundled(self.data, self.test_vectors)


def compile(
    module: torch.nn.Module | torch.export.ExportedProgram | FilePath,
    inputs: Any = None,
    target: str | None = None,
    *,
    methods: Mapping[str, Any] | None = None,
    calibration: Any = None,
    calibration_sequences: Any = None,
    test_inputs: Any = None,
    calibration_labels: Any = None,
    test_labels: Any = None,
    metric: Callable[[Any, Any], Any] | None = None,
    preprocess: Callable[[Path], Any] | None = None,
    against: FilePath | None = None,
    **options: Any,
) -> Program:
    """Compile a module, which is left unchanged.

    Args:
        module: the model, a program from `torch.export`, or the path of an ONNX or .tflite file.
        inputs: example inputs: a tensor, a tuple of them, or a dict of keyword inputs.
        target: a name from `armc targets`. With `board=`, it is that board's by default.
        methods: in place of `inputs`, example inputs for each of several methods. A sample is then a method's name
            and its inputs.
        calibration: samples, as an iterable, a function that returns one, or the path of a file or folder.
        calibration_sequences: for a model with state, an iterable of such sources. The state is reset before each.
        test_inputs: samples for verification. They never change what is compiled.
        calibration_labels, test_labels: one label for each of those samples.
        metric: a score of `(outputs, labels)` where higher is better, in place of top-1.
        preprocess: turns the path of a sample file into the model's inputs.
        against: an older program. What changed is then in `report.comparison`.
        options: the flags of `armc compile` with underscores: the fields of `armc.options.Options` and of
            `armc.report.gates.Gates`. `int` is `--int`, and is the default where the target has no float. With
            `as_firmware=True`, the memory gates judge what `Program.save_firmware` writes.

    Raises:
        UsageError: the options are wrong.
        ArmcError: the model cannot be compiled. A failed gate raises nothing: see `report.gates`.
    """
    if target is None and options.get("board") is None:
        raise UsageError("compile needs a target or a board, such as target='ethos-u55-128'")
    options.setdefault("int8", options.pop("int", target is None or not find_target(target).has_float))
    settings, gates = split_options(target=target, **options)
    older = read_older(against, gates)

    from armc.frontend.model import Model

    model = Model.of(
        module,
        inputs,
        methods,
        calibration=calibration,
        calibration_sequences=calibration_sequences,
        tests=test_inputs,
        calibration_labels=calibration_labels,
        test_labels=test_labels,
        metric=metric,
        preprocess=preprocess,
    )
    program = build(model, settings, gates, older)
    if gates.as_firmware:
        _require_c_form(program.data, program.report)
    return program


def load(program: Program | FilePath) -> LoadedProgram:
    """A program, a .pte or a _vela.tflite, ready to run on the host: `load(path).run("forward", x)`.

    Raises:
        ArmcError: the file is missing, damaged, or has a delegate that armc does not run.
    """
    from armc.verification.running import LoadedProgram

    if isinstance(program, Program):
        return LoadedProgram(program.data, "the program", program.tosa)
    return LoadedProgram(reader.load(program), str(program))


def split_options(**given: Any) -> tuple[Options, Gates]:
    _refuse_unknown(given, Options, Gates)
    settings, limits = Options(**_fields_of(Options, given)), Gates(**_fields_of(Gates, given))
    if settings.minimize and not limits.has_floor:
        raise UsageError("--minimize needs a floor on accuracy: add --min-snr, --min-agreement or --max-drop")
    if settings.minimize and not settings.verify:
        raise UsageError("--minimize verifies that the program keeps its floor: drop --no-verify")
    return settings, limits


def _refuse_unknown(given: Mapping[str, Any], *kinds: type) -> None:
    known = [each.name for kind in kinds for each in dataclasses.fields(kind)]
    for name in given:
        if name not in known:
            raise UsageError(f"unknown option {name}.{did_you_mean(name, known)}")


def _fields_of(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: given[each.name] for each in dataclasses.fields(kind) if each.name in given}


def read_older(against: FilePath | None, gates: Gates) -> Report | None:
    if against is None and gates.max_growth is not None:
        raise UsageError("--max-growth needs an older program to compare with: add --against OLD.pte")
    return None if against is None else read_report(against)


def build(model: Model, options: Options, gates: Gates, older: Report | None = None) -> Program:
    from armc.pipeline.driver import compile_model

    if options.scores_every_sample and not options.verify_samples:
        options = dataclasses.replace(options, verify_samples=sys.maxsize)
    result = compile_model(model, options, gates, lambda trial: _gated(trial, gates, older).gates)
    data, report = result.data, result.report
    report.notes += model.remarks.notes
    report.warnings += model.remarks.warnings
    return Program(data, _gated(report, gates, older), result.tosa, result.test_vectors, result.plan, result.tflite)


def _require_c_form(data: bytes, report: Report) -> None:
    if not report.firmware:
        translate(data, report, "model")  # which raises the reason


def _gated(report: Report, gates: Gates, older: Report | None) -> Report:
    add_real_time(report, report.board.core_mhz if report.board else None)
    if older:
        report.comparison = compare(older, report, gates.as_firmware)
    gates.apply(report)
    return report


def read_report(path: FilePath, *, against: FilePath | None = None, **gates: Any) -> Report:
    """The report of any .pte, .bpte or _vela.tflite, from the file alone and without torch.

    Args:
        path: the program.
        against: an older program. What changed is then in `report.comparison`.
        gates: the fields of `armc.report.gates.Gates`. Their results are in `report.gates`.

    Raises:
        ArmcError: the file is missing, damaged, or no ExecuTorch program.
    """
    _refuse_unknown(gates, Gates)
    limits = Gates(**gates)
    older = read_older(against, limits)
    data = reader.load(path)
    report = report_of(data, str(path))
    if limits.board:
        board = limits.board if isinstance(limits.board, Board) else find_board(limits.board)
        board_fit.move_to(report, board, as_firmware=limits.as_firmware)
    return _gated(report, limits, older)
