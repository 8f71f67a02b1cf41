"""From a region's TOSA file to its delegate blob: Vela for Ethos-U, the model converter for VGF, as it is for TOSA."""

import math
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from armc import native
from armc.core.dag import Graph
from armc.core.errors import ArmcError, Refusal, first_line
from armc.core.qparams import INT8
from armc.pte import ethos_u
from armc.schedule import Delegate
from armc.targets import Target
from armc.targets.cost import Cost
from armc.targets.vela import Vela, VelaResult
from armc.tosa import build
from armc.tosa.serialize import serialize

_SCRATCH_REGION = 1


@dataclass(frozen=True)
class Compiled:
    delegate: Delegate
    vela: VelaResult | None = None


def run_vela(vela: Vela, tosa: bytes, *, tables: bool = False) -> VelaResult:
    try:
        return vela.compile(tosa, tables=tables)
    except native.NativeError as error:
        if isinstance(error, native.NativeCrash):
            _check_that_it_works(vela)
        raise Refusal(f"Vela rejects it: {' '.join(str(error).split())[:200]}") from error


def _check_that_it_works(vela: Vela) -> None:
    """Or else every operator would be sent to the CPU, one after another."""
    x = build.placeholder((1, 1, 1, 8), INT8)
    try:
        vela.compile(serialize(Graph([x], [build.rescale(x, 0.5, INT8)])).data)
    except native.NativeError as error:
        raise ArmcError(f"Vela does not work here, even on the simplest graph: {first_line(error)}") from error


def cost(vela: Vela, tosa: bytes) -> Cost:
    return run_vela(vela, tosa).cost


def compile_tosa(
    target: Target, vela: Vela | None, tosa: bytes, inputs: Sequence[int], outputs: Sequence[int]
) -> Compiled:
    """`inputs` and `outputs` are the bytes of each argument. Raises Refusal if the back end cannot take the graph."""
    assert target.backend
    specs = {"tosa_spec": target.tosa_spec}
    result = None
    if vela:
        result = run_vela(vela, tosa, tables=True)
        # The runtime binds arguments by position and checks nothing, so a difference would go unnoticed there.
        for ports, sizes in ((result.inputs, inputs), (result.outputs, outputs)):
            if [(math.prod(port[:7]), port[8]) for port in ports] != [(size, _SCRATCH_REGION) for size in sizes]:
                raise Refusal("Vela drops or resizes one of its inputs or outputs")
        if not result.commands:
            raise Refusal("Vela leaves no command for it")
        blob = ethos_u.pack(result.commands, result.weights, result.scratch, result.inputs, result.outputs)
        specs |= {"compile_flags": " ".join(result.settings.flags), "output_format": "vela", "target": target.name}
    else:
        blob = _convert_to_vgf(tosa) if target.backend == "VgfBackend" else tosa
    return Compiled(Delegate(target.backend, blob, {key: value.encode() for key, value in specs.items()}), result)


def find_converter() -> str:
    folders = os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", "")))
    converter = shutil.which("model-converter", path=folders)
    if converter:
        return converter
    raise ArmcError("the vgf target needs Arm's model converter. In armc's folder, run: pip install \".[vgf]\"")


def _convert_to_vgf(tosa: bytes) -> bytes:
    with tempfile.TemporaryDirectory(prefix="armc-") as folder:
        Path(folder, "m.tosa").write_bytes(tosa)
        command = [find_converter(), "-i", "m.tosa", "-o", "m.vgf"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            errors = [line.partition("error:")[2] for line in done.stderr.splitlines() if "error:" in line]
            raise Refusal(f"the model converter rejects it: {first_line(Exception((errors or [done.stderr])[0]))}")
        return Path(folder, "m.vgf").read_bytes()


def is_converted_from(delegate: Delegate, tosa: bytes) -> bool:
    try:
        return _convert_to_vgf(tosa) == delegate.blob
    except Refusal:
        return False
