"""Quantized .tflite files on the U55-128, by armc and by stock Vela: python -m benchmarks.stock_vela FILE..."""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import armc

TARGET = "ethos-u55-128"
# armc's defaults for that target.
SETTINGS = "--config Arm/vela.ini --system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"


def by_vela(path: Path) -> tuple[int, int] | None:
    """Cycles and scratch, if it keeps the whole model on the NPU."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config", TARGET, "--output-dir", folder]
        log = subprocess.run([*command, *SETTINGS.split()], capture_output=True, text=True, check=True).stdout
        if "CPU operators = 0 " not in log:
            return None
        (summary,) = csv.DictReader(next(Path(folder).glob("*_summary*.csv")).read_text().splitlines())
    return int(float(summary["cycles_total"])), int(float(summary["sram_memory_used"]) * 1024)


def main(paths: list[Path]) -> None:
    print("| file | cycles, armc / Vela | scratch, armc / Vela |\n|---|---:|---:|")
    gains = []
    for path in paths:
        method, theirs = armc.compile(path, target=TARGET, verify=False).report.main, by_vela(path)
        cycles, scratch = method.npu_cycles, max(each.scratch_bytes or 0 for each in method.delegates)
        if theirs and cycles and method.fully_delegated:
            gains.append(theirs[0] / cycles)
        their_cycles, their_scratch = (f"{each:,}" for each in theirs) if theirs else ("not whole", "not whole")
        print(f"| `{path.stem}` | {cycles:,} / {their_cycles} | {scratch:,} / {their_scratch} |")
    print(
        f"\nVela takes {statistics.geometric_mean(gains):.2f} times the cycles, over the {len(gains)} that are whole."
    )


if __name__ == "__main__":
    main([Path(each) for each in sys.argv[1:]])
