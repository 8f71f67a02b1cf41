"""Trained models, as they are and with --minimize: python -m benchmarks.trained FOLDER

The folder holds a model file, with its samples, for each name in FLOORS.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

FLOORS = {"anomaly": 32.3, "wake_words": 28, "cifar_resnet": 19.1, "keywords": 18}  # in dB
TARGETS = ("ethos-u55-128", "ethos-u85-256")
TITLES = ("model", "NPU", "cycles", "flash, B", "scratch, B", "dB", "top-1, %", "time, s", "memory, MiB")


def row(model, target, figure, folder):
    stem = folder / f"{model.stem}-{target}-{figure}"
    flags = ["-t", target, "--int", "--strip", "--require-full-delegation", "--verify-samples", "1000"]
    flags += ["-o", f"{stem}.pte", "--json", f"{stem}.json", "--intermediates", stem]
    if figure != "none":
        flags += ["--minimize", figure, "--min-snr", str(FLOORS[model.stem])]
    command = [sys.executable, Path(__file__).with_name("timed.py"), sys.executable, "-m", "armc", "compile", model]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):
        raise SystemExit(done.stderr[-2000:])
    seconds, mebibytes = map(float, done.stdout.split())
    report = json.loads(Path(f"{stem}.json").read_text())
    (method,) = report["methods"]
    task, (output,) = method["accuracy"]["task"], method["accuracy"]["outputs"]
    failed = "".join(f" (fails {gate['flag']})" for gate in report["gates"] if not gate["passed"])
    return (
        model.stem + failed,
        target.removeprefix("ethos-").upper(),
        *(f"{x:,}" for x in (method["npu_cycles"], report["program_bytes"], method["delegates"][0]["scratch_bytes"])),
        f"{output['snr_db']:.1f}",
        f"{100 * task['program']:.2f} / {100 * task['float_model']:.2f}" if task else "",
        f"{seconds:.0f}",
        f"{mebibytes:.0f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", choices=FLOORS)
    parser.add_argument("--target", action="append")
    parser.add_argument("--minimize", action="append", choices=("none", "flash", "cycles"))
    parser.add_argument("--keep", type=Path, help="a folder for the programs and their reports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for figure in args.minimize or ("none", "flash", "cycles"):
            print(f"\n--minimize {figure}\n\n| {' | '.join(TITLES)} |\n|---|---|" + "---:|" * (len(TITLES) - 2))
            for name in args.model or FLOORS:
                for target in args.target or TARGETS:
                    cells = row(args.folder / f"{name}.py", target, figure, args.keep or Path(temporary))
                    print(f"| {' | '.join(cells)} |", flush=True)
