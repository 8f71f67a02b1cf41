"""State that torch.export cannot see: a plain attribute or a list that `forward` writes, and a later call reads."""

import contextlib
import copy
import inspect
import itertools
import operator
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from armc.core.errors import ArmcError
from armc.core.torch_private import own_buffers
from armc.data.samples import Samples
from armc.frontend.export import Exported, Reference
from armc.ir.module import Module

_DEPTH, _MIN_CALLS = 4, 8
_REMEDY = "Hold state in register_buffer and write it with copy_(), or pass it in and out and use --state."
_MODULES_OWN = frozenset(vars(nn.Module()))
Attribute = tuple[str, str]  # a module's path, and a name in it


def refuse_hidden_state(exported: Exported, module: Module, samples: Samples, calls: int) -> None:
    """An attribute that changes is no state if it only caches a constant, or keeps a result for the curious.

    So the model is held against a twin whose changing attributes are put back before each call.
    """
    if isinstance(exported.module, fx.GraphModule):
        return
    model = Reference(exported.module, exported.model)
    first = list(
        _calls(exported, module, samples.select(sorted(samples.numbers_of(x.name)[0] for x in module.methods)))
    )
    # Every other round is scaled down, since state may not show while one sample is repeated.
    later = itertools.chain.from_iterable(_calls(exported, module, samples, x) for x in itertools.cycle((1, 0.5)))
    before = _fingerprints(model.module, module)
    answers = [model(*call) for call in first]
    suspects = _changed(before, _fingerprints(model.module, module))
    if not suspects:
        if not module.states and not all(map(_are_same, answers[0], model(*first[0]))):
            raise ArmcError(
                "the model gives two results for one input: it is random, or keeps state that torch.export cannot "
                f"see, such as a global.\n{_REMEDY}"
            )
        return
    model, twin = (Reference(exported.module, exported.model) for _ in range(2))
    initial = {key: _copy_of(key, twin.module) for key in suspects if key in before}
    endless = itertools.chain(first, itertools.islice(later, 1, None))
    for number, call in enumerate(itertools.islice(endless, max(calls, _MIN_CALLS))):
        for path, name in suspects:
            attributes = _holder(twin.module, (path, name))
            if (path, name) in initial:
                attributes[name] = _copied(initial[path, name], twin.module)
            else:
                attributes.pop(name, None)
        try:
            results = model(*call)
        except ArmcError:  # it ran off the end of a cache
            return
        if not all(map(_are_same, results, twin(*call))):
            raise _hidden(suspects)
        before, previous = _fingerprints(model.module, module), before
        if number >= len(first) and not _changed(previous, before):
            return
    for suspect in suspects:
        if _decides(suspect, model, first):
            raise _hidden([suspect])


def _hidden(attributes: list[Attribute]) -> ArmcError:
    names = ", ".join(".".join(filter(None, ("self", *key))) for key in attributes[:3])
    return ArmcError(
        f"the model keeps state in {names}, which torch.export cannot see: the program would forget it.\n{_REMEDY}"
    )


def _decides(attribute: Attribute, model: Reference, calls: list[tuple[str, list[Tensor]]]) -> bool:
    """Whether a test of a Python number that still changes, such as `self.calls > 600`, can change the results."""
    value = _holder(model.module, attribute).get(attribute[1])
    if type(value) not in (int, float):
        return False
    for answer in (operator.not_, lambda _: True, lambda _: False):
        honest, misled = Reference(model.module, model.model), Reference(model.module, model.model)
        _holder(misled.module, attribute)[attribute[1]] = _misleading(value, answer)
        with contextlib.suppress(ArmcError):  # an assertion of the model's
            if not all(all(map(_are_same, honest(*call), misled(*call))) for call in calls):
                return True
    return False


def _misleading(value: Any, answer: Callable[[bool], bool]) -> Any:
    """The same number, except that each test of it, or of a number computed from it, is passed through `answer`."""
    if type(value) not in (int, float):
        return value

    def test(name: str) -> Callable[..., Any]:
        def method(_: Any, *others: Any) -> Any:
            truth = getattr(float(value), name)(*others)
            return truth if truth is NotImplemented else answer(truth)

        return method

    def arithmetic(name: str) -> Callable[..., Any]:
        def method(_: Any, other: Any) -> Any:
            own = float(value) if isinstance(other, float) else value
            return _misleading(getattr(own, name)(other), answer)

        return method

    methods = {f"__{name}__": test(f"__{name}__") for name in ("lt", "le", "gt", "ge", "eq", "ne", "bool")}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        methods |= {dunder: arithmetic(dunder) for dunder in (f"__{name}__", f"__r{name}__")}
    return type("Misleading", (type(value),), methods)(value)


def _holder(root: nn.Module, attribute: Attribute) -> dict[str, Any]:
    owner = root.get_submodule(attribute[0])
    return own_buffers(owner) if attribute[1] in own_buffers(owner) else vars(owner)


def _calls(exported: Exported, module: Module, samples: Samples, gain: float = 1) -> Iterator[tuple[str, list[Tensor]]]:
    for sample in samples:
        method, supply = module.method_for(sample), (x * gain if x.is_floating_point() else x for x in sample)
        examples = enumerate(exported.model.examples[method.name].tensors)
        if method.stream:  # its samples are a few frames each, and the model takes clips
            yield method.name, [x * gain if x.is_floating_point() else x for _, x in examples]
            continue
        yield method.name, [x if index in method.loops.values() else next(supply) for index, x in examples]


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-6, 1e-9, equal_nan=True)


def _changed(before: Mapping[Attribute, Hashable], after: Mapping[Attribute, Hashable]) -> list[Attribute]:
    return [key for key in after if key not in before or before[key] != after[key]]


def _copy_of(attribute: Attribute, root: nn.Module) -> Any:
    holder = _holder(root, attribute)
    value = holder[attribute[1]]
    is_buffer = holder is own_buffers(root.get_submodule(attribute[0]))
    return copy.deepcopy(value) if is_buffer else _copied(value, root)


def _copied(value: Any, root: nn.Module) -> Any:
    """It still refers to the very same modules, weights and buffers."""
    return copy.deepcopy(value, {id(each): each for each in (*root.modules(), *root.parameters(), *root.buffers())})


def _fingerprints(root: nn.Module, module: Module) -> dict[Attribute, Hashable]:
    known: dict[int, Hashable] = dict.fromkeys(map(id, (*root.modules(), *root.parameters(), *root.buffers())))

    def of(value: Any, depth: int) -> Hashable:
        if value is None or isinstance(value, (int, float, str, np.generic)):
            return repr(value)
        if id(value) not in known and depth:
            known[id(value)] = None
            known[id(value)] = of_container(value, depth - 1)
        return known.get(id(value))

    def of_container(value: Any, depth: int) -> Hashable:
        if isinstance(value, Tensor):
            # One value counts as contiguous with any stride, but only a stride of 1 can be viewed as bytes.
            dense = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
            return value.shape, zlib.crc32(dense.view(torch.uint8).numpy().data)
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, (Mapping, list, tuple, deque)):
            return tuple(of(each, depth) for each in (value.values() if isinstance(value, Mapping) else value))
        is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
        return None if is_code else tuple(of(each, depth) for each in getattr(value, "__dict__", {}).values())

    states = {id(buffer) for path, buffer in root.named_buffers(remove_duplicate=False) if path in module.states}
    fingerprints = {}
    for path, each in root.named_modules():
        for name, value in vars(each).items():
            if name not in _MODULES_OWN and f"{path}.{name}".lstrip(".") not in module.states:
                fingerprints[path, name] = of(value, _DEPTH)
        for name, buffer in own_buffers(each).items():  # a write through `.data` is not traced either
            if id(buffer) not in states:
                fingerprints[path, name] = None if buffer is None else of_container(buffer, 0)
    return fingerprints
