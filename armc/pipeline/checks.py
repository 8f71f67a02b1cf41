"""The invariant of the float stages: armc's graph still computes what the user's module does."""

from torch import Tensor

from armc.core.dag import ordered
from armc.core.errors import ArmcError, InternalError
from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.pipeline.verify import float_results
from armc.quantization.observers import running
from armc.readers.source import Source


def float_results_are_kept(source: Source, module: Module, samples: Samples) -> None:
    """A second call shows state that torch.export did not see, and values that it took for constants."""
    numbers = sorted(number for method in module.methods for number in samples.numbers_of(method.name)[:2])
    calls = [samples[number] for number in numbers * (1 if len(numbers) > 1 else 2)]
    with running("calibration"):
        pairs = list(zip(float_results(source, module, calls), module.run(calls), strict=True))
    # A quantized model's rounding turns the least difference into whole steps.
    tolerance = 0.3 if source.is_quantized else 0.02
    for call, (expected, actual) in enumerate(pairs):
        method = module.method_for(calls[call])
        for index, (port, wanted, found) in enumerate(zip(method.outputs, expected, actual, strict=True)):
            if wanted.shape == found.shape and _may_list_ties(method.graph.outputs[index]):
                continue
            if wanted.shape != found.shape or (not call and _differs(wanted, found, tolerance)):
                raise InternalError("simplify", f"{port.name} is no longer what the model computes")
            if _differs(wanted, found, tolerance):
                raise ArmcError(
                    f"from its second call on, the model's {port.name} differs from the exported graph's.\n"
                    "It is random, or it keeps state that torch.export cannot see: hold state in register_buffer."
                )


def _may_list_ties(output: Node) -> bool:
    return not output.is_float and any(node.op.leaves_ties_open for node in ordered([output]))


def _differs(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """Reordered float arithmetic may flip a comparison here and there, so a few elements are allowed to."""
    expected, actual = (x.double().nan_to_num(0, 1e30, -1e30) for x in (expected, actual))
    allowed = tolerance * (expected.abs() + expected.abs().mean()) + 1e-3
    return int(((expected - actual).abs() > allowed).sum()) > expected.numel() // 20
