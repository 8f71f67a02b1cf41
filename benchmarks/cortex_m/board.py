"""Runs a program on an emulated core."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from armc.targets import Core, find_core

# QEMU's machine for each core, and the instructions in one tick of its SysTick.
MACHINES = {"m0plus": ("mps2-an385", 40), "m4": ("mps2-an386", 40), "m55": ("mps3-an547", 31.25)}
_QEMU = "qemu-system-arm -nographic -monitor none -serial none -nic none -semihosting -icount shift=0"


class BoardError(Exception):
    pass


@dataclass(frozen=True)
class Board:
    image: Path

    @property
    def core(self) -> Core:
        return find_core(self.image.stem)

    def outputs(self, program: bytes, sample: bytes) -> bytes:
        return self._run(program, sample)[1]

    def instructions(self, program: bytes, sample: bytes) -> int:
        ticks = re.findall(r"ticks (\d+)", self._run(program, 2 * sample)[0])
        return round(int(ticks[0]) * MACHINES[self.image.stem][1])

    def _run(self, program: bytes, samples: bytes) -> tuple[str, bytes]:
        command = [*_QEMU.split(), "-M", MACHINES[self.image.stem][0], "-kernel", str(self.image.resolve())]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "m.pte").write_bytes(program)
            Path(folder, "in.bin").write_bytes(samples)
            done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True, timeout=600)
            if done.returncode:
                raise BoardError(" ".join((done.stdout + done.stderr).split()))
            return done.stdout + done.stderr, Path(folder, "out.bin").read_bytes()
