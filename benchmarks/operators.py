"""Single operators over shapes and axes, against what their bytes and products need: python -m benchmarks.operators

It prints the worst first. A ratio far over the others' is a cliff that some model will fall off.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import armc
from armc import native
from armc.targets import find_target

# An operation takes some hundred cycles to start, and a program some bytes of commands, however small it is.
LEAST_CYCLES, LEAST_BYTES = 2000, 4096
MACS_FOR_A_BYTE = 64  # an NPU with so many MACs reads or writes about one byte in each cycle
SHAPES = {"deep": (1, 16, 16, 64), "thin": (1, 64, 64, 3), "long": (1, 2, 2048, 4), "odd": (1, 17, 33, 21)}
PICTURES = {"deep": (1, 64, 16, 16), "thin": (1, 3, 64, 64), "odd": (1, 21, 17, 33)}

ALONG_AN_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "amax": torch.amax,
    "argmax": lambda x, axis: x.argmax(axis).int(),
    "softmax": torch.softmax,
    "norm": lambda x, axis: x.norm(dim=axis),
    "cumsum": torch.cumsum,
    "flip": lambda x, axis: x.flip(axis),
    "roll": lambda x, axis: x.roll(1, axis),
    "cat": lambda x, axis: torch.cat([x, x.tanh()], axis),
    "pad": lambda x, axis: F.pad(x, (0, 0) * (3 - axis) + (1, 2)),
    "every second": lambda x, axis: x[(slice(None),) * axis + (slice(None, None, 2),)],
    "repeat": lambda x, axis: x.repeat_interleave(2, axis),
    "times its mean": lambda x, axis: x * x.mean(axis, keepdim=True),
}
ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "product": lambda x: x * x.flip(1),
    "where": lambda x: torch.where(x > x.roll(1, 1), x, 0.5),
}
LAYERS: dict[str, Callable[[int], Callable[[Tensor], Tensor]]] = {
    "conv 3x3": lambda channels: nn.Conv2d(channels, channels, 3, padding=1),
    "conv, stride 4": lambda channels: nn.Conv2d(channels, channels, 4, 4),
    "conv, dilation 3": lambda channels: nn.Conv2d(channels, channels, 3, padding=3, dilation=3),
    "conv, reflected": lambda channels: nn.Conv2d(channels, channels, 3, padding=1, padding_mode="reflect"),
    "depthwise, times 2": lambda channels: nn.Conv2d(channels, 2 * channels, 3, groups=channels),
    "transposed conv": lambda channels: nn.ConvTranspose2d(channels, channels, 4, 2, 1),
    "max pool": lambda channels: nn.MaxPool2d(3, 2, 1),
    "average pool": lambda channels: nn.AvgPool2d(3, 1, 1),
    "adaptive pool": lambda channels: nn.AdaptiveAvgPool2d(5),
    "nearest": lambda channels: nn.Upsample(scale_factor=3),
    "bilinear": lambda channels: nn.Upsample(scale_factor=2, mode="bilinear"),
    "pixel shuffle": lambda channels: nn.Sequential(nn.Conv2d(channels, 4 * channels, 1), nn.PixelShuffle(2)),
    "pixel unshuffle": lambda channels: lambda x: F.pixel_unshuffle(x[..., :16, :16], 2),
    "instance norm": nn.InstanceNorm2d,
}


@dataclass
class Case:
    name: str
    function: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]
    is_picture: bool = False


class Model(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _along(x: Tensor, function: Callable[[Tensor, int], Tensor], axis: int) -> Tensor:
    return function(x, axis)


def cases() -> Iterator[Case]:
    for kind, shape in SHAPES.items():
        for name, function in ALONG_AN_AXIS.items():
            for axis in (2, 3):
                yield Case(f"{name}, axis {axis}, {kind}", partial(_along, function=function, axis=axis), shape)
        for name, unary in ELEMENTWISE.items():
            yield Case(f"{name}, {kind}", unary, shape)
    for kind, shape in PICTURES.items():
        for name, make in LAYERS.items():
            yield Case(f"{name}, {kind}", make(shape[1]), shape, is_picture=True)


def measure(case: Case, target: str) -> tuple[float, float, float] | None:
    """Its cycles, scratch and flash, each over its bound. None if it is not whole on the NPU."""
    model, x = Model(case.function).eval(), torch.randn(case.shape)
    options = {"verify": False, "strip": True, "nhwc_io": case.is_picture}
    program = armc.compile(model, x, target, calibration=[(x,)], **options)
    method, npu = program.report.main, find_target(target).npu
    if not method.fully_delegated or not npu:
        return None
    (delegate,) = method.delegates
    moved = x.numel() + model(x).numel()
    weights = sum(each.numel() for each in model.parameters())
    cycles = max(delegate.floor_cycles or 0, npu.cycles_for(moved * MACS_FOR_A_BYTE), LEAST_CYCLES)
    return (
        (delegate.npu_cycles or 0) / cycles,
        (delegate.scratch_bytes or 0) / max(moved, LEAST_BYTES),
        len(program.data) / (weights + LEAST_BYTES),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their name")
    parser.add_argument("--target", default="ethos-u55-128")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    chosen = [case for case in cases() if not arguments.words or any(word in case.name for word in arguments.words)]
    with native.helpers():
        results = {case.name: measure(case, arguments.target) for case in chosen}
    print("| case | cycles | scratch | flash |\n|---|---:|---:|---:|")
    for name, ratios in sorted(results.items(), key=lambda row: -max(row[1] or [float("inf")])):
        cells = [f"{ratio:.1f}" for ratio in ratios] if ratios else ["not whole", "", ""]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
