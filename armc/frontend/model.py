"""A model with its example inputs and its samples, from a file or from the caller's own objects."""

import contextlib
import copy
import inspect
import math
import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from armc.core.errors import ArmcError, UsageError, did_you_mean, first_line
from armc.core.remarks import Remarks
from armc.core.sources import user_code
from armc.core.torch_private import load_quantized_operators, pytree
from armc.facts import record
from armc.frontend.checkpoints import load_weights
from armc.frontend.locate import GRAPH_SUFFIXES, Call
from armc.frontend.script import run_script
from armc.options import check_size, parse_input


@dataclass
class Example:
    """One call of a method, by which it is traced."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(inputs: Any, kwargs: Mapping[str, Any] | None = None) -> "Example":
        if isinstance(inputs, Mapping):
            args, kwargs = (), {**inputs, **(kwargs or {})}
        else:
            args, kwargs = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), dict(kwargs or {})
        return Example(*pytree.tree_map_only((np.ndarray, torch.Tensor), _as_example, (args, kwargs)))

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]


@dataclass
class Model:
    module: Any  # a torch.nn.Module, an ExportedProgram, or the Path of an ONNX or .tflite file
    examples: dict[str, Example]  # by the name of the method. Such a file's reader makes up those that are missing.
    has_named_samples: bool = False  # each sample is a method's name and its inputs
    calibration: Any = None
    calibration_sequences: Any = None
    tests: Any = None
    folder: Path | None = None  # source lines are given relative to it
    has_real_examples: bool = True
    calibration_labels: Any = None
    test_labels: Any = None
    metric: Callable[[Any, Any], Any] | None = None
    preprocess: Callable[[Path], Any] | None = None
    working_folder: Path | None = None  # that the model file changed to, and that its own paths start from
    fixed_axes: list[str] = field(default_factory=list)  # that were free, and took their sizes from a saved example
    input_flags: Sequence[str] = ()  # --inputs, for such a file's reader
    remarks: Remarks = field(default_factory=Remarks)

    def __post_init__(self) -> None:
        for name, function in (("Metric", self.metric), ("Preprocess", self.preprocess)):
            if function is not None and not callable(function):
                raise ArmcError(f"{name} must be a function, and is a {type(function).__name__}")

    def use_sample_files(self, calibration: Sequence[Path], tests: Path | None) -> None:
        """In place of its own samples. Its labels go with those, and stay only if it has none."""
        place = Path.absolute if self.working_folder else Path
        if calibration:
            if self.calibration is not None or self.calibration_sequences is not None:
                self.calibration_labels = None
            self.calibration, self.calibration_sequences = None, list(map(place, calibration))
        if tests:
            self.tests, self.test_labels = place(tests), self.test_labels if self.tests is None else None

    @staticmethod
    def of(module: Any, inputs: Any, methods: Any = None, kwargs: Any = None, **rest: Any) -> "Model":
        if isinstance(module, (str, os.PathLike)):
            if methods is not None:
                raise UsageError("an ONNX or .tflite file has one method")
            examples = {} if inputs is None else {"forward": Example.of(inputs, kwargs)}
            return Model(_graph_file(Path(module)), examples, **rest)
        if not isinstance(module, (nn.Module, ExportedProgram)):
            raise ArmcError(f"the model is a {type(module).__name__}, not a torch.nn.Module")
        if isinstance(module, torch.jit.ScriptModule):
            raise ArmcError("the model is TorchScript, which torch.export cannot read: give the Python module")
        if methods is not None:
            if inputs is not None:
                raise UsageError("each of the model's methods has its own example inputs, so it takes no others")
            return Model(module, _method_examples(module, methods), has_named_samples=True, **rest)
        if inputs is None and isinstance(module, ExportedProgram) and module.example_inputs:
            inputs, kwargs = module.example_inputs[0], {**module.example_inputs[1], **(kwargs or {})}
            rest["fixed_axes"] = list(_free_axes(module))
        elif inputs is None:
            raise UsageError("the model has no example inputs: give their shapes with --inputs, such as 1x3x224x224")
        return Model(module, {"forward": Example.of(inputs, kwargs)}, **rest)


def _graph_file(path: Path) -> Path:
    if path.suffix.lower() not in GRAPH_SUFFIXES:
        raise ArmcError(f"the model is the path {path}, and only an .onnx or .tflite file can be given so")
    if not path.is_file():
        raise ArmcError(f"there is no file {path}")
    return path.absolute()


def _free_axes(program: ExportedProgram) -> Iterator[str]:
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    for name, example in zip(
        program.graph_signature.user_inputs, pytree.tree_leaves(program.example_inputs), strict=False
    ):
        for axis, size in enumerate(getattr(values.get(str(name)), "shape", ())):
            if not str(size).isdecimal():
                yield f"axis {axis} of {name} at {example.shape[axis]}"


def _method_examples(module: nn.Module | ExportedProgram, methods: Any) -> dict[str, Example]:
    if isinstance(module, ExportedProgram):
        raise ArmcError("an exported program has one method: for several, give the Python module")
    if not isinstance(methods, Mapping) or not methods:
        raise ArmcError('ModelMethods must map names of methods to example inputs, such as {"decode": (token,)}')
    for name in methods:
        if not isinstance(name, str) or not name.isidentifier() or not callable(getattr(module, name, None)):
            own = [each for each in dir(module) if each not in dir(nn.Module) and callable(getattr(module, each, None))]
            raise ArmcError(f"{type(module).__name__} has no method {name!r}.{did_you_mean(str(name), own)}")
        if name == record.METHOD:
            raise ArmcError(f"a method cannot be named {name}: armc keeps its record under that name")
    return {name: Example.of(() if inputs is None else inputs) for name, inputs in methods.items()}


def _as_example(array: Any) -> torch.Tensor:
    check_size("an example input", math.prod(array.shape))
    tensor = torch.as_tensor(array).detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).clone(memory_format=torch.contiguous_format)


def working_copy(module: nn.Module) -> nn.Module:
    """In eval mode and float32, with state of its own. The caller's module is never touched."""
    attributes = (value for each in module.modules() for value in vars(each).values())
    # weight_norm leaves tensors with a history, which deepcopy refuses.
    memo: dict[int, Any] = {
        id(x): x.detach().clone() for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf
    }
    try:
        module = copy.deepcopy(module, memo)
    except Exception as error:
        raise ArmcError(
            f"the model cannot be copied, and armc never changes the original: {first_line(error)}"
        ) from error
    with contextlib.suppress(NotImplementedError):  # a module from PT2E refuses, and is in eval mode already
        module.eval()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta:
            raise ArmcError("the model's weights are on the meta device, so they have no values")
        tensor.data = tensor.data.cpu().float() if tensor.is_floating_point() else tensor.data.cpu()
    return module


def load_model(path: Path, name: str | None, inputs: Sequence[str] = (), weights: Path | None = None) -> Model:
    suffix, folder = path.suffix.lower(), path.resolve().parent
    if suffix not in GRAPH_SUFFIXES and str(folder) not in sys.path:  # nothing beside a file of data is imported
        sys.path.insert(0, str(folder))
    if suffix in GRAPH_SUFFIXES:
        model = Model.of(path, None, input_flags=inputs)
    elif suffix == ".py":
        start = Path.cwd()
        with contextlib.chdir(start):
            model = _from_python(path, Call.parse(name or "ModelUnderTest"), inputs, has_weights=bool(weights))
            model.working_folder = None if Path.cwd() == start else Path.cwd()
    else:
        made_up = _made_up_inputs(inputs)
        module = _read_exported(path) if suffix == ".pt2" else _read_pickled(path)
        model = Model.of(module, made_up, folder=folder, has_real_examples=not made_up)
    if weights and not isinstance(model.module, nn.Module):
        raise UsageError(f"--weights is for a PyTorch module, and {path.name} has weights of its own")
    if weights:
        load_weights(model.module, weights, model.remarks)
    return model


def _made_up_inputs(flags: Sequence[str]) -> tuple[torch.Tensor, ...] | None:
    tensors = []
    for shape, dtype in map(parse_input, flags):
        if dtype.startswith("float"):
            tensors.append(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
        else:
            tensors.append(torch.zeros(shape, dtype=getattr(torch, dtype)))
    return tuple(tensors) or None


def _from_python(path: Path, call: Call, input_flags: Sequence[str], *, has_weights: bool) -> Model:
    folder = path.resolve().parent
    script = run_script(path)
    names, remarks = vars(script), Remarks()
    if call.name not in names:
        modules = [key for key, value in names.items() if _is_model(value, script.__name__)]
        hint = f" Pick one with {path.name}:NAME, from: {', '.join(modules)}." if modules else ""
        raise ArmcError(f"{path.name} defines no {call.name}.{did_you_mean(call.name, modules)}{hint}")
    module, methods = names[call.name], names.get("ModelMethods")
    inputs = names.get("ModelInputs") if methods is None else None
    with user_code(f"{call.name} could not be built", folder):
        if callable(module) and not isinstance(module, (nn.Module, ExportedProgram)):
            maker, module = module, module(*call.args, **call.kwargs)
            if isinstance(maker, type) and not has_weights and _has_random_weights(module, maker, call):
                remarks.warn(f"{call.name} is a class, so its weights are random: give trained ones with --weights")
        elif call.args or call.kwargs:
            raise UsageError(f"{call.name} is built already, so it takes no arguments")
        if isinstance(module, tuple) and len(module) == 2:
            module, inputs = module
        is_graph_file = isinstance(module, (str, os.PathLike))
        if input_flags:
            inputs = None if is_graph_file else _made_up_inputs(input_flags)
        inputs = inputs() if inspect.isfunction(inputs) else inputs
        methods = methods() if inspect.isfunction(methods) else methods
    if inputs is None and methods is None and "ModelKwargs" in names:
        inputs = ()
    if inputs is None and methods is None and not is_graph_file and not isinstance(module, ExportedProgram):
        raise ArmcError(f"{path.name} defines no ModelInputs. Add a tuple of example inputs, or pass --inputs.")
    return Model.of(
        folder / module if is_graph_file and not Path(module).exists() else module,
        inputs,
        methods,
        kwargs=names.get("ModelKwargs", {}),
        calibration=names.get("CalibrationInputs"),
        calibration_sequences=names.get("CalibrationSequences"),
        tests=names.get("TestInputs"),
        calibration_labels=names.get("CalibrationLabels"),
        test_labels=names.get("TestLabels"),
        metric=_function(names.get("Metric")),
        preprocess=_function(names.get("Preprocess")),
        folder=folder,
        has_real_examples=not input_flags,
        input_flags=input_flags,
        remarks=remarks,
    )


def _has_random_weights(module: Any, maker: type, call: Call) -> bool:
    """A class may load its own weights. Then a second instance has the same."""
    if not isinstance(module, nn.Module):
        return False
    with torch.random.fork_rng(devices=[]):
        twin = maker(*call.args, **call.kwargs)
    pairs = zip(module.parameters(), twin.parameters(), strict=False)
    return any(nn.parameter.is_lazy(x) or not (x.is_meta or torch.equal(x, y)) for x, y in pairs)


def _function(value: Any) -> Any:
    """A class of that name is something else, such as the base of torchmetrics or a layer of the model."""
    return None if isinstance(value, type) else value


def _is_model(value: Any, script: str) -> bool:
    is_own_class = isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == script
    return isinstance(value, nn.Module) or is_own_class


def _read_exported(path: Path) -> ExportedProgram:
    load_quantized_operators()
    if not zipfile.is_zipfile(path):
        raise ArmcError(f"{path} is truncated, or was not written by torch.export.save")
    with user_code(f"{path} could not be read as an exported program", None):
        return torch.export.load(path)


def _read_pickled(path: Path) -> Any:
    try:
        module = torch.load(path, map_location="cpu", weights_only=False)
    except (AttributeError, ImportError) as error:
        advice = "Put the file that defines its class beside it, or load it from a .py model file."
        raise ArmcError(f"{path} needs code that is not here: {first_line(error)}\n{advice}") from error
    except Exception as error:
        raise ArmcError(f"{path} could not be read with torch.load: {first_line(error)}") from error
    if isinstance(module, Mapping):
        advice = f"Name their model: armc compile model.py:Net --weights {path}"
        raise ArmcError(f"{path} holds weights (a state dict), not a module.\n{advice}")
    return module
