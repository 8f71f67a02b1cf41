"""Samples for a model with several methods. Each is a call: a method's name, its inputs, and perhaps a label."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from armc.core.errors import ArmcError, did_you_mean
from armc.core.sources import user_code
from armc.data import labels
from armc.data.arrays import opened
from armc.data.reader import PATHS, Item, Reader
from armc.data.samples import MethodSample, Samples
from armc.data.slots import ARRAYS, Misfit


class CallReader(Reader):
    def __init__(self, readers: Mapping[str, Reader], folder: Path | None) -> None:
        super().__init__([], next(iter(readers.values())).remarks, folder)
        self.readers = readers

    def _check_all(self) -> None:
        for reader in self.readers.values():
            reader.decoder.check_depth()

    def _empty(self) -> Samples:
        return Samples([], {name: reader.slots for name, reader in self.readers.items()})

    def _source(self, source: Any, name: str) -> Iterator[Item]:
        with user_code(f"{name} raised", self.folder), contextlib.ExitStack() as stack:
            source = source() if callable(source) else source
            if isinstance(source, PATHS):
                name, is_pickled = str(source), Path(source).suffix.lower() in (".pt", ".pth")
                source = stack.enter_context(opened(Path(source))) if is_pickled else None
            if not isinstance(source, Iterable) or isinstance(source, (*ARRAYS, Mapping)):
                raise Misfit(f"{name} is not a list of calls. {self._form()} A .pt file can hold such a list.")
            for at, call in enumerate([source] if _is_call(source) else source):
                yield from self._call(call, f"{name}[{at}]")

    def _call(self, call: Any, where: str) -> Iterator[Item]:
        if not _is_call(call):
            raise Misfit(f"{where} does not name a method. {self._form()}")
        method, (inputs, label) = call[0], (*call[1:], None, None)[:2]
        if method not in self.readers:
            known = did_you_mean(method, list(self.readers)) or f" It has: {', '.join(self.readers)}"
            raise ArmcError(f"{where} calls {method!r}, which is not among the model's methods.{known}")
        for item in self.readers[method].call(inputs, f"{where}, for {method},"):
            own = item.label if label is None else labels.as_label(label)
            yield Item(MethodSample(method, item.sample), own, item.rows, file=item.file)

    def _form(self) -> str:
        return f"With methods, a sample is a name and its inputs, such as ({next(iter(self.readers))!r}, (x,))."


def _is_call(item: Any) -> bool:
    return isinstance(item, (tuple, list)) and 1 <= len(item) <= 3 and isinstance(item[0], str)
