"""Sets armc beside ExecuTorch's Arm backend, and prints the tables of docs/benchmarks.md.

Both programs are measured the same way: Vela compiles each one's TOSA again, and the .pte runs on the host.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from armc import native
from armc.data.scores import Error
from armc.pte import ethos_u, reader
from armc.report.reading import report_of
from armc.runtime.ethos_u import Interpreter
from armc.runtime.executor import Executor
from armc.targets import find_target
from armc.targets.vela import configure
from benchmarks.models import MODELS
from benchmarks.pretrained import PRETRAINED

HERE = Path(__file__).parent
TARGETS = ("ethos-u55-128", "ethos-u85-256")


@dataclass
class Figures:
    seconds: float
    mebibytes: float
    cycles: int = 0
    scratch: int = 0
    flash: int = 0
    snr_db: float = 0
    cpu_operators: int = 0


def model_file():
    return HERE / ("pretrained.py" if os.environ["BENCHMARK_MODEL"] in PRETRAINED else "models.py")


def compile_with(compiler, target, folder):
    model, output = model_file(), folder / "model.pte"
    flags = ["-t", target, "--int", "--no-verify", "-o", output, "--intermediates", folder]
    commands = {
        "armc": ["-m", "armc", "compile", model, *flags],
        "peer": [HERE / "peer.py", model, target, output, folder],
    }
    command = [sys.executable, HERE / "timed.py", sys.executable, *commands[compiler]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{compiler} failed:\n{done.stderr[-2000:]}")
    return Figures(*map(float, done.stdout.split()))


def measure(compiler, target, model):
    with tempfile.TemporaryDirectory() as name, native.helpers():
        figures, data = compile_with(compiler, target, Path(name)), Path(name, "model.pte").read_bytes()
        graphs = [path.read_bytes() for path in Path(name).rglob("*.tosa")]
        return replace(figures, **figures_of(data, graphs, target, model))


def figures_of(data, graphs, target, model):
    """Those that depend on the program alone."""
    report, method = report_of(data), reader.read(data)[0]
    run, error = Executor(method, lambda delegate: Interpreter(delegate.blob)), Error()
    for inputs in model["TestInputs"]:
        error.add(model["ModelUnderTest"](*inputs).detach(), run(inputs)[0])
    vela = configure(find_target(target))
    cycles = 0
    for delegate in method.delegates:
        flags = dict(each.partition("=")[::2] for each in delegate.specs["compile_flags"].decode().split())
        own = replace(vela, fast_decoder="--disable-fwd" not in flags, chaining="--disable-chaining" not in flags)
        own = replace(own, arena_cache_size=int(flags["--arena-cache-size"])) if "--arena-cache-size" in flags else own
        commands = bytes(ethos_u.unpack(delegate.blob)["cmd_data"])
        cycles += next(each.cycles for each in map(own.compile, graphs) if each.commands == commands)
    return {
        "cycles": cycles,
        "scratch": max(each.scratch_bytes for each in report.main.delegates),
        "flash": len(data),
        "snr_db": error.snr_db,
        "cpu_operators": sum(report.main.cpu_operators.values()),
    }


def print_comparison(target, names):
    columns = {"cycles": ",", "scratch": ",", "flash": ",", "snr_db": ".1f", "seconds": ".1f", "mebibytes": ".0f"}
    print(f"\n| {target} | cycles | scratch, B | flash, B | signal to noise, dB | wall time, s | peak memory, MiB |")
    print("|---|" + "---:|" * len(columns))
    pairs = []
    for name in names:
        os.environ["BENCHMARK_MODEL"] = name
        model = runpy.run_path(str(model_file()))
        ours, theirs = (measure(compiler, target, model) for compiler in ("armc", "peer"))
        cells = [f"{getattr(ours, key):{form}} / {getattr(theirs, key):{form}}" for key, form in columns.items()]
        if ours.cpu_operators or theirs.cpu_operators:
            name += f" (CPU operators: {ours.cpu_operators} / {theirs.cpu_operators})"
        else:
            pairs.append((ours, theirs))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if pairs:
        means = {
            key: f"{statistics.geometric_mean(getattr(b, key) / getattr(a, key) for a, b in pairs):.2f}x"
            for key in columns.keys() - {"snr_db"}
        }
        means["snr_db"] = f"{statistics.fmean(a.snr_db - b.snr_db for a, b in pairs):+.1f}"
        print(f"| **armc's gain** | {' | '.join(f'**{means[key]}**' for key in columns)} |")


def print_scaling():
    print("\n| residual blocks | wall time, s | peak memory, MiB |\n|---:|---:|---:|")
    for blocks in (2, 20, 200):
        os.environ["BENCHMARK_MODEL"] = str(blocks)
        with tempfile.TemporaryDirectory() as name:
            figures = compile_with("armc", TARGETS[0], Path(name))
        print(f"| {blocks} | {figures.seconds:.1f} | {figures.mebibytes:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", action="append", choices=[*PRETRAINED, *MODELS])
    parser.add_argument("--target", action="append")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for target in args.target or TARGETS:
        # Trained networks show accuracy, for which one NPU is enough. Random weights serve for cycles and memory alone.
        for models in (PRETRAINED, MODELS) if target == TARGETS[0] or args.model else (MODELS,):
            names = [name for name in args.model or models if name in models]
            if names:
                print_comparison(target, names)
    print_scaling()
