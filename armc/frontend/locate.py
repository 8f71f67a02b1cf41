"""What can be said of a model file before torch is imported."""

import ast
import contextlib
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.options import Options, parse_input

GRAPH_SUFFIXES = (".onnx", ".tflite")
_SUFFIXES = (".py", ".pt2", ".pt", ".pth", *GRAPH_SUFFIXES)
_CHECKPOINT_SUFFIXES = (".ckpt", ".safetensors", ".bin")
_KERAS_SUFFIXES = (".h5", ".keras", ".pb")


class Call(NamedTuple):
    """What follows the colon in `model.py:Net(classes=4)`."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]

    @staticmethod
    def parse(text: str) -> "Call":
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
            match ast.parse(text.strip(), mode="eval").body:
                case ast.Name(name):
                    return Call(name, [], {})
                case ast.Call(ast.Name(name), args, keywords) if all(each.arg for each in keywords):
                    kwargs = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                    return Call(name, [ast.literal_eval(each) for each in args], kwargs)
        raise UsageError(f"{text} is neither a name nor a call with literal arguments, such as Net(4, kind='small')")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    name: str | None  # with its arguments, if it has any

    @staticmethod
    def parse(text: str) -> "ModelFile":
        match = re.fullmatch(r"(.*?\.py):(.*)", text, re.IGNORECASE | re.DOTALL)
        return ModelFile(Path(match[1]), match[2] or None) if match else ModelFile(Path(text), None)

    def check(self, options: Options, inputs: Sequence[str]) -> None:
        path, suffix = self.path, self.path.suffix.lower()
        for text in inputs:
            if "=" not in text and suffix not in GRAPH_SUFFIXES:
                parse_input(text)
        if self.name:
            Call.parse(self.name)
        if not path.exists():
            near = [each.name for each in path.parent.glob("*") if each.suffix in _SUFFIXES]
            raise ArmcError(f"there is no file {path}.{did_you_mean(path.name, near)}")
        if suffix not in _SUFFIXES or path.is_dir():
            raise ArmcError(f"{path} is not a model file: armc takes .py, .pt2, .pt, .onnx and .tflite.{self._hint()}")
        if suffix in (".pt", ".pth") and not inputs:
            raise UsageError(
                f"{path} has no example inputs: give their shapes with --inputs, such as 1x3x224x224.\n"
                f"If it holds weights alone, name their model: armc compile model.py:Net --weights {path}"
            )
        if not self._may_be_quantized():
            options.require_quantization()

    def _hint(self) -> str:
        suffix = self.path.suffix.lower()
        if suffix == ".pte":
            return f" For a compiled program, use: armc report {self.path}"
        if suffix in _CHECKPOINT_SUFFIXES:
            return f" For a checkpoint, name its model: armc compile model.py:Net --weights {self.path}"
        return " Convert a Keras or TensorFlow model to .tflite first." if suffix in _KERAS_SUFFIXES else ""

    def _may_be_quantized(self) -> bool:
        suffix = self.path.suffix.lower()
        if suffix == ".py":  # which may name such a file as its model
            return any(each.encode() in self.path.read_bytes() for each in GRAPH_SUFFIXES)
        if suffix != ".pt2":
            return suffix in GRAPH_SUFFIXES
        with contextlib.suppress(Exception), zipfile.ZipFile(self.path) as archive:
            graphs = [name for name in archive.namelist() if name.endswith(".json") and "models/" in name]
            return not graphs or any(b"quantized_decomposed" in archive.read(name) for name in graphs)
        return True  # loading it will say what is wrong with it
