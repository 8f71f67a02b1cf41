"""The invariant of the float stages: armc's graph still computes what the user's module does."""

import torch
from torch import Tensor

from armc.core.dag import ordered
from armc.core.errors import ArmcError, InternalError
from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.quantization.observers import running
from armc.readers.source import Source
from armc.streaming.reference import stream_results
from armc.verification.verify import float_results

_CHECKED_CALLS = 32
_TOLERANCE = 0.02


def float_results_are_kept(source: Source, module: Module, samples: Samples) -> None:
    """A second call shows state that torch.export did not see, and values that it took for constants."""
    if module.methods[0].stream:
        _stream_is_the_model(source, module, samples)
        return
    numbers = sorted(number for method in module.methods for number in samples.numbers_of(method.name)[:2])
    calls = [samples[number] for number in numbers * (1 if len(numbers) > 1 else 2)]
    with running("calibration"):
        pairs = list(zip(float_results(source, module, calls), module.run(calls), strict=True))
    for call, (expected, actual) in enumerate(pairs):
        method = module.method_for(calls[call])
        for index, (port, wanted, found) in enumerate(zip(method.outputs, expected, actual, strict=True)):
            if wanted.shape == found.shape and _may_differ(source, method.graph.outputs[index]):
                continue
            if wanted.shape != found.shape or (not call and _differs(wanted, found)):
                raise InternalError("simplify", f"{port.name} is no longer what the model computes")
            if _differs(wanted, found):
                raise ArmcError(
                    f"from its second call on, the model's {port.name} differs from the exported graph's.\n"
                    "It is random, or it keeps state that torch.export cannot see: hold state in register_buffer."
                )


def _stream_is_the_model(source: Source, module: Module, samples: Samples) -> None:
    """Over more than a window, since a graph that was traced for one length may hold that length as a constant."""
    (method,) = module.methods
    stream = method.stream
    assert stream
    count = stream.warm_up_calls + min(stream.inputs[0].window // stream.inputs[0].step + 2, _CHECKED_CALLS)
    if stream.longest_verified_calls is not None and any(x.follows == "recording" for x in stream.outputs):
        count = min(count, stream.longest_verified_calls)
    calls = samples.select(samples.sequences[0][:count])
    with running("calibration"):
        pairs = list(zip(stream_results(source, method, calls), module.run(calls), strict=True))[stream.warm_up_calls :]
    for index, output in enumerate(stream.outputs):
        if not pairs or output.starts_on_zeros or _may_differ(source, method.graph.outputs[index]):
            continue
        expected, actual = (torch.stack([pair[side][index] for pair in pairs]) for side in (0, 1))
        if expected.shape != actual.shape or _differs(expected, actual):
            raise ArmcError(
                f"--stream: the frames of {output.name} differ from those that the model gives for a whole recording.\n"
                "Does it compute with its input's length, or count frames from the end? Write those as constants."
            )


def _may_differ(source: Source, output: Node) -> bool:
    """A quantized model's rounding turns the least difference into whole steps, and ties come in any order."""
    if source.is_quantized:
        return True
    return not output.is_float and any(node.op.leaves_ties_open for node in ordered([output]))


def _differs(expected: Tensor, actual: Tensor) -> bool:
    """Reordered float arithmetic may flip a comparison here and there, so a few elements are allowed to."""
    expected, actual = (x.double().nan_to_num(0, 1e30, -1e30) for x in (expected, actual))
    allowed = _TOLERANCE * (expected.abs() + expected.abs().mean()) + 1e-3
    return int(((expected - actual).abs() > allowed).sum()) > expected.numel() // 20
