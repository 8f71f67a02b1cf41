"""A PyTorch model, by way of torch.export."""

from collections.abc import Callable

from armc.frontend.decompose import decompose
from armc.frontend.export import Exported, Reference, export
from armc.frontend.model import Model
from armc.ir.module import Module
from armc.options import Options
from armc.readers.source import Original, Source


class TorchSource(Exported, Source):
    def trace(self, options: Options, *, quantized: bool, warn: Callable[[str], None]) -> Module:
        return decompose(self, options, quantized=quantized, warn=warn)

    def original(self) -> Original:
        return Reference(self.module, self.model)


def read_pytorch(model: Model) -> TorchSource:
    return TorchSource(**vars(export(model)))
