"""Example inputs for a model file, which holds none, and whose shapes may have free dimensions."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.core.remarks import Remarks
from armc.data import arrays, folders, media
from armc.data.slots import ARRAYS, type_name
from armc.frontend.model import Model
from armc.options import check_size, parse_input
from armc.readers.network import Edge, Network

Shape = tuple[int, ...]
_PICTURES_COMPARED = 16


@dataclass
class Inputs:
    examples: dict[Edge, Tensor] = field(default_factory=dict)  # in the file's order
    made_up: set[Edge] = field(default_factory=set)
    constants: dict[Edge, Tensor] = field(default_factory=dict)  # the program does not take these


def inputs_for(network: Network, model: Model) -> Inputs:
    inputs, shapes, tensors = Inputs(), dict[Edge, Shape](), dict[Edge, Tensor]()
    for edge, given in _given(network, model).items():
        if isinstance(given, Tensor):
            tensors[edge], shapes[edge] = _as_example(edge, given), tuple(given.shape)
        elif not isinstance(given, str) or (_is_scalar(edge) and _is_number(given)):
            inputs.constants[edge] = _scalar(edge, given)
        else:
            shapes[edge] = _parsed_shape(edge, given)
    for edge, shape in shapes.items():
        if not _fits(edge, shape):
            raise UsageError(f"{network.file} takes {edge.name} as {_shown(edge.shape)}, and not as {_shown(shape)}")
    edges = [edge for edge in network.inputs if edge not in inputs.constants]
    _fix_free_dimensions(edges, shapes, model)
    for edge in edges:
        check_size(f"the input {edge.name}", math.prod(shapes[edge]))
        if not math.prod(shapes[edge]):
            raise ArmcError(f"the input {edge.name} of {network.file} is empty")
    generator = torch.Generator().manual_seed(0)
    for edge in edges:
        inputs.examples[edge] = tensors[edge] if edge in tensors else _made_up(edge, shapes[edge], generator)
    inputs.made_up = set(edges) - set(tensors)
    return inputs


def _given(network: Network, model: Model) -> dict[Edge, Any]:
    """The texts of --inputs, or else the caller's tensors and numbers. Each is by name or by position."""
    named: Mapping[str, Any]
    if model.input_flags or not model.examples:
        parts = [text.rpartition("=") for text in model.input_flags]
        named = {name.strip(): text.strip() for name, _, text in parts if name}
        unnamed: Sequence[Any] = [text.strip() for name, _, text in parts if not name]
        if len(named) + len(unnamed) < len(parts):
            raise UsageError("--inputs names one input twice")
    else:
        named, unnamed = model.examples["forward"].kwargs, model.examples["forward"].args
    by_name = {edge.name: edge for edge in network.inputs}
    takes = f"{network.file} takes {', '.join(f'{edge.name} ({_shown(edge.shape)})' for edge in network.inputs)}"
    for name in named:
        if name not in by_name:
            raise UsageError(f"there is no input {name!r}.{did_you_mean(name, by_name)} {takes}")
    others = [edge for edge in network.inputs if edge.name not in named]
    if len(unnamed) > len(others):
        raise UsageError(f"{len(named) + len(unnamed)} inputs are given, and {takes}")
    return {by_name[name]: value for name, value in named.items()} | dict(zip(others, unnamed, strict=False))


def _shown(shape: Sequence[int | str]) -> str:
    return "x".join("?" if isinstance(size, str) else str(size) for size in shape) or "a scalar"


def _is_scalar(edge: Edge) -> bool:
    return all(size == 1 for size in edge.shape)


def _is_number(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return math.isfinite(float(text))
    return text.lower() in ("true", "false")


def _scalar(edge: Edge, given: Any) -> Tensor:
    if not _is_scalar(edge) or not _is_number(str(given)):
        raise UsageError(f"{edge.name} is {_shown(edge.shape)}, so it cannot be fixed at {given!r}")
    number = float({"true": 1, "false": 0}.get(str(given).lower(), given))
    value = torch.tensor(number, dtype=torch.float64).to(edge.dtype)
    if not edge.dtype.is_floating_point and value.item() != number:
        raise UsageError(f"{edge.name} is {type_name(edge.dtype)}, which cannot hold {given}")
    return value.reshape([1] * len(edge.shape))


def _parsed_shape(edge: Edge, text: str) -> Shape:
    shape, dtype = parse_input(text)
    own = edge.qparams.dtype if edge.qparams else type_name(edge.dtype)
    if ":" in text and dtype != own and not (dtype.startswith("float") and own == "float32"):
        raise UsageError(f"--inputs {text}: {edge.name} is {own}. For another type, use --input-format.")
    return shape


def _as_example(edge: Edge, tensor: Tensor) -> Tensor:
    if edge.qparams and type_name(tensor.dtype) == edge.qparams.dtype:
        return torch.as_tensor(edge.qparams.decode(tensor.numpy())).float()
    if tensor.is_floating_point() != edge.dtype.is_floating_point:
        raise UsageError(f"the example for {edge.name} is {type_name(tensor.dtype)}, not {type_name(edge.dtype)}")
    return tensor.to(edge.dtype)


def _made_up(edge: Edge, shape: Shape, generator: torch.Generator) -> Tensor:
    if edge.qparams:
        low, high = edge.qparams.limits
        codes = torch.randint(low, high + 1, shape, generator=generator)
        return torch.as_tensor(edge.qparams.decode(codes.numpy())).float()
    if edge.dtype.is_floating_point:
        return torch.randn(shape, generator=generator)
    return torch.zeros(shape, dtype=edge.dtype)


def _fits(edge: Edge, shape: Shape) -> bool:
    pairs = zip(edge.shape, shape, strict=False)
    return len(shape) == len(edge.shape) and all(isinstance(own, str) or own == size for own, size in pairs)


def _fix_free_dimensions(edges: list[Edge], shapes: dict[Edge, Shape], model: Model) -> None:
    """By a dimension of the same name in an earlier input, or by the samples. A batch is 1."""
    by_name: dict[int | str, int] = {}

    def learn(edge: Edge) -> None:
        by_name.update(pair for pair in zip(edge.shape, shapes[edge], strict=True) if pair[0] not in ("", "?"))

    for edge in list(shapes):
        learn(edge)
    for edge in edges:
        if edge in shapes:
            continue
        sizes = [size if isinstance(size, int) else by_name.get(size) for size in edge.shape]
        if len(sizes) > 1 and sizes[0] is None:
            sizes[0] = 1
        shape = tuple(size for size in sizes if size is not None)
        if len(shape) < len(sizes):
            shape = _shape_of_samples(edge, edge is edges[0], model)
            model.remarks.note(f"{edge.name} is {_shown(shape)}, like the samples. --inputs gives it another shape.")
        shapes[edge] = shape
        learn(edge)


def _shape_of_samples(edge: Edge, is_first: bool, model: Model) -> Shape:
    samples = model.calibration
    if samples is None and isinstance(model.calibration_sequences, Sequence) and model.calibration_sequences:
        samples = model.calibration_sequences[0]
    with contextlib.chdir(model.working_folder or "."):
        for shape in _sample_shapes(samples, edge, is_first):
            if _fits(edge, shape):
                return shape
    example = "x".join(str(size) if isinstance(size, int) else "N" for size in edge.shape)
    raise UsageError(f"the input {edge.name} has free dimensions: give their sizes with --inputs {edge.name}={example}")


def _sample_shapes(samples: Any, edge: Edge, is_first: bool) -> Iterator[Shape]:
    """The shapes that one call's input could have."""
    if isinstance(samples, (str, os.PathLike)):
        yield from _shapes_in(Path(samples), edge, is_first)
    elif isinstance(samples, Mapping):
        if edge.name in samples:
            yield from _sample_shapes(samples[edge.name], edge, True)
        elif samples:
            yield from _sample_shapes(next(iter(samples.values())), edge, is_first)
    elif isinstance(samples, Sequence) and samples:
        yield from _sample_shapes(samples[0], edge, is_first)
    elif isinstance(samples, ARRAYS) and is_first:
        shape = tuple(samples.shape)
        if len(edge.shape) > 1:
            yield (1, *shape[1:])  # a batch of them
        yield from (shape, shape[1:], (1, *shape))


def _shapes_in(path: Path, edge: Edge, is_first: bool) -> Iterator[Shape]:
    with folders.unzipped(path) if path.suffix.lower() == ".zip" else contextlib.nullcontext(path) as place:
        files = [place]
        if place.is_dir():
            files = [place / name for name in folders.sample_files(place, path, Remarks(), any_kind=True)]
        if files[0].suffix.lower() in arrays.SUFFIXES:
            with arrays.opened(files[0]) as content:
                yield from list(_sample_shapes(content, edge, is_first))
        elif is_first and files[0].suffix.lower() in media.PICTURES:
            sizes = set(map(_picture_size, files[:_PICTURES_COMPARED]))
            if len(sizes) == 1:  # pictures of several sizes do not say which the model is for
                (size,) = sizes
                yield from ((1, 3, *size), (1, *size, 3), (1, 1, *size), (1, *size, 1))


def _picture_size(path: Path) -> Shape:
    from PIL import Image, ImageOps

    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as picture:
        width, height = ImageOps.exif_transpose(picture).size
        return height, width
    return ()
