"""--weights: a state dict, a safetensors file or a trainer's checkpoint. No pickled code is run."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from armc.core.errors import ArmcError, first_line
from armc.core.remarks import Remarks
from armc.data.folders import and_more

_USUAL_PLACES = ("", "state_dict", "model_state_dict", "model", "state_dict.model")
_KEYS_SHOWN = 5


class _Inert:
    """Stands for any class or function that a checkpoint names, such as those of Lightning's hyperparameters."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    """torch's `weights_only` refuses a whole file for one unknown object. This passes the object over."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Each is a new function, and a new class below, since a pickle can set attributes on what it names.
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _flat(storage).as_strided(shape, strides, offset)
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


def _flat(storage: Any) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped())


class _Candidate(NamedTuple):
    place: str  # such as state_dict.model, for the keys under "state_dict" that begin with "model."
    tensors: dict[str, Tensor]


def load_weights(module: nn.Module, path: Path, remarks: Remarks) -> None:
    own = module.state_dict(keep_vars=True)
    candidates = [each for place, tensors in _state_dicts(_read(path)) for each in _by_prefix(place, tensors, own)]
    if not candidates:
        raise ArmcError(f"{path} holds no state dict: save one with torch.save(model.state_dict(), FILE)")
    best = max(len(own.keys() & each.tensors.keys()) for each in candidates)
    fitting = [each for each in candidates if len(own.keys() & each.tensors.keys()) == best]
    chosen = min(fitting, key=lambda each: each.place not in _USUAL_PLACES)
    _load(module, chosen.tensors, path)
    others = [each.place for each in fitting if not _are_equal(each.tensors, chosen.tensors)]
    if others:
        remarks.warn(f"{path} has several sets of weights: armc took {chosen.place}, and not {_listed(others)}")


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ArmcError(f"there is no file {path}")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # its header, after the header's length
        if is_safetensors:
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                    raise ArmcError(f"{path} is TorchScript, which holds code: save the model's state_dict() instead")
        unpickling = SimpleNamespace(
            __name__="inert", Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
        )
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", pickle_module=unpickling, weights_only=False)
    except (ArmcError, MemoryError):
        raise
    except Exception as error:
        raise ArmcError(f"{path} is damaged, or is no checkpoint: {first_line(error)}") from error


def _state_dicts(content: Any, place: str = "", depth: int = 3) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each dict of tensors, and the keys that lead to it."""
    if not isinstance(content, Mapping) or not depth:
        return
    # torch.compile wraps a module, at any depth, under this name.
    named = {key.replace("_orig_mod.", ""): value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    if tensors:
        yield place, tensors
    for key, value in named.items():
        yield from _state_dicts(value, f"{place}.{key}".strip("."), depth - 1)


def _by_prefix(place: str, tensors: dict[str, Tensor], own: Mapping[str, Any]) -> Iterator[_Candidate]:
    """Lightning and DataParallel hold the model in an attribute, whose name comes before each key."""
    prefixes = {""}
    for key in tensors:
        starts = [at + 1 for at, letter in enumerate(key) if letter == "."]
        prefixes.update(key[:start] for start in starts if key[start:] in own)
    for prefix in sorted(prefixes):
        inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        yield _Candidate(f"{place}.{prefix}".strip("."), inside)


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return all(torch.equal(first[key].float(), second[key].float()) for key in first.keys() & second.keys())


def _load(module: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    own = module.state_dict(keep_vars=True)
    misfits = {
        key: f"{key} is {list(value.shape)} in the file and {list(own[key].shape)} in the model"
        for key, value in tensors.items()
        if isinstance(own.get(key), Tensor) and not nn.parameter.is_lazy(own[key]) and own[key].shape != value.shape
    }
    try:
        result = module.load_state_dict({key: tensors[key] for key in tensors if key not in misfits}, strict=False)
    except RuntimeError as error:
        raise ArmcError(f"{path} does not fit the model: {' '.join(str(error).split())[:300]}") from error
    given = {id(own[key]) for key in tensors if key in own}  # safetensors stores tied weights once
    missing = [key for key in result.missing_keys if id(own.get(key)) not in given]
    faults = {"missing from the file": missing, "not in the model": result.unexpected_keys}
    lines = [f"{fault}: {_listed(keys)}" for fault, keys in faults.items() if keys]
    if misfits:
        lines.append(_listed(list(misfits.values())))
    if lines:
        raise ArmcError("\n".join([f"{path} does not fit the model.", *lines]))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_KEYS_SHOWN]) + and_more(len(names) - _KEYS_SHOWN)
