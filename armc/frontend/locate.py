"""What can be said of a model file before torch is imported."""

import contextlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.options import Options, parse_input

_SUFFIXES = (".py", ".pt2", ".pt", ".pth")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    name: str | None

    @staticmethod
    def parse(text: str) -> "ModelFile":
        file, _, name = text.rpartition(":")
        return ModelFile(Path(file), name or None) if file.lower().endswith(".py") else ModelFile(Path(text), None)

    def check(self, options: Options, inputs: Sequence[str]) -> None:
        for text in inputs:
            parse_input(text)
        path, suffix = self.path, self.path.suffix.lower()
        if not path.exists():
            near = [each.name for each in path.parent.glob("*") if each.suffix in _SUFFIXES]
            raise ArmcError(f"there is no file {path}.{did_you_mean(path.name, near)}")
        if suffix not in _SUFFIXES or path.is_dir():
            hint = f" For a compiled program, use: armc report {path}" * (suffix == ".pte")
            raise ArmcError(f"{path} is not a model file: armc takes .py, .pt2 and .pt.{hint}")
        if suffix in (".pt", ".pth") and not inputs:
            raise UsageError(f"{path} has no example inputs: give their shapes with --inputs, such as 1x3x224x224")
        if suffix != ".pt2" or not self._may_be_quantized():
            options.require_quantization()

    def _may_be_quantized(self) -> bool:
        with contextlib.suppress(Exception), zipfile.ZipFile(self.path) as archive:
            graphs = [name for name in archive.namelist() if name.endswith(".json") and "models/" in name]
            return not graphs or any(b"quantized_decomposed" in archive.read(name) for name in graphs)
        return True  # loading it will say what is wrong with it
