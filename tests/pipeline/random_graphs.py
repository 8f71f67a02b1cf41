"""Small random graphs from a seed. `python -m tests.pipeline.random_graphs FIRST LAST` checks a range of seeds."""

import copy
import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from armc import native
from tests.support import M55, TOSA_FP, TOSA_INT, U55, U85, build

TARGETS = (U55, U85, M55, TOSA_INT, TOSA_FP)
SIZES = (1, 1, 2, 3, 3, 4, 5, 7, 8, 17)
# Of each output's range. Each of a graph's steps rounds once or twice, and none is steep.
STEPS = 12


def _shape(rng, rank):
    while math.prod(shape := [rng.choice(SIZES) for _ in range(rank)]) > 3000:
        pass
    return shape


def _step(rng, values):
    """A function of all the values so far, drawn to suit their shapes. It raises if it does not."""
    at, other = (rng.choice([len(values) - 1, rng.randrange(len(values))]) for _ in range(2))
    x = values[at]
    rank, axis = x.dim(), rng.randrange(max(x.dim(), 1))
    size = x.shape[axis] if rank else 1
    perm, start, step = rng.sample(range(rank), rank), rng.randrange(size), rng.randint(1, 4)
    axes, keep = rng.sample(range(rank), rng.randint(min(rank, 1), min(rank, 3))), rng.random() < 0.5
    constant = torch.randn([n if rng.random() < 0.4 else 1 for n in x.shape][rng.randint(0, rank) :])
    binary = rng.choice([torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum])
    unary = rng.choice([torch.relu, torch.tanh, torch.sigmoid, torch.abs, torch.neg, F.silu, F.relu6, F.hardtanh])
    factors = [n for n in range(1, x.numel() + 1) if x.numel() % n == 0]
    ends, mode = (rng.randint(0, 2), rng.randint(0, 3)), rng.choice(["constant", "reflect", "replicate", "circular"])
    weight, first = torch.randn(rng.choice(SIZES), x.shape[-1] if rank else 1), rng.choice(factors)
    steps = [
        lambda v: unary(v[at]),
        lambda v: binary(v[at], v[other]),
        lambda v: binary(v[at], v[other]),
        lambda v: binary(v[at], constant),
        lambda v: binary(v[at], v[at].mean(axes, keepdim=True)),
        lambda v: v[at] * -0.7 + 0.3,
        lambda v: v[at].permute(perm),
        lambda v: v[at].permute(perm),
        lambda v: v[at].reshape(first, -1),
        lambda v: v[at].flatten(max(axis - 1, 0), axis),
        lambda v: v[at].unsqueeze(axis),
        lambda v: v[at].unflatten(axis, (-1, step)),
        lambda v: v[at][(slice(None),) * axis + (slice(start, None, step),)],
        lambda v: v[at].select(axis, start),
        lambda v: torch.cat([v[at], v[other]], axis),
        lambda v: torch.cat([unary(v[at]), v[at]], axis),
        lambda v: v[at].flip(axes),
        lambda v: v[at].roll(step, axis),
        lambda v: v[at].unsqueeze(axis).repeat_interleave(step, axis),
        lambda v: F.pad(v[at], ends, mode),
        lambda v: v[at].mean(axes, keep),
        lambda v: v[at].amax(axes, keep),
        lambda v: v[at].amin(axes, keep),
        lambda v: v[at].softmax(axis),
        lambda v: v[at].cumsum(axis) / size**0.5,
        lambda v: torch.where(constant > 0, v[at], v[other]),
        lambda v: F.linear(v[at], weight / weight.shape[1] ** 0.5),
        lambda v: v[at] @ v[other].mT / v[at].shape[-1] ** 0.5,
        lambda v: binary(*v[at].chunk(2, axis)),
    ]
    if rank in (3, 4) and rng.random() < 0.6:
        steps = _window_steps(rng, at, x.shape[1], rank - 2)
    return rng.choice(steps)


def _window_steps(rng, at, channels, rank):
    groups = rng.choice([1, 1, channels, *(n for n in (2, 4) if channels % n == 0)])
    taps, stride, dilation = (
        [rng.choice(among) for _ in range(rank)] for among in ((1, 2, 3, 5), (1, 1, 2, 4), (1, 1, 1, 2, 3))
    )
    padding, outputs = [rng.randint(0, size // 2) for size in taps], groups * rng.randint(1, 3)
    kind = {
        name: getattr(nn, f"{name}{rank}d")
        for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "BatchNorm", "AdaptiveAvgPool")
    }
    norm = kind["BatchNorm"](channels).eval()
    norm.running_mean.normal_()
    layers = [
        *[kind["Conv"](channels, outputs, taps, stride, padding, dilation, groups)] * 3,
        kind["ConvTranspose"](channels, outputs, taps, stride, padding, [rng.randrange(n) for n in stride], groups),
        kind["MaxPool"](taps, stride, padding, ceil_mode=rng.random() < 0.5),
        kind["AvgPool"](taps, stride, padding, rng.random() < 0.5, rng.random() < 0.5),
        kind["AdaptiveAvgPool"](taps),
        nn.Upsample(
            scale_factor=rng.choice([2, 3, 1.5]), mode=rng.choice(["nearest", "bilinear" if rank == 2 else "linear"])
        ),
        norm,
    ]
    layer = rng.choice(layers).requires_grad_(False)
    return [lambda v: layer(v[at])]


class RandomGraph(nn.Module):
    """Some inputs go unused, some are read twice, and any value may be an output: an input too, or one twice."""

    def __init__(self, seed, length=None):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        first = _shape(rng, rng.choice([0, 1, 2, 3, 3, 4, 4, 4, 5, 6]))
        self.shapes = [first, *([n if rng.random() < 0.7 else 1 for n in first] for _ in range(rng.randint(0, 2)))]
        values, self.steps = [torch.randn(shape) for shape in self.shapes], []
        while len(self.steps) < (length or 2 + seed % 5):
            try:
                result = (step := _step(rng, values))(values)
            except (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError):
                continue
            if 0 < result.numel() <= 6000 and result.dim() <= 6 and result.abs().max() > 0.05:
                values.append(result)
                self.steps.append(step)
        self.returned = [len(values) - 1, *(rng.randrange(len(values)) for _ in range(rng.randint(0, 2)))]

    def forward(self, *inputs):
        values = list(inputs)
        for step in self.steps:
            values.append(step(values))
        return [values[at] for at in self.returned]


def _steps_of_outputs(graph, samples):
    """An output's own int8 step, or more if rounding the tensors before it to theirs would move it by more."""
    everything = copy.copy(graph)
    everything.returned = range(len(graph.shapes) + len(graph.steps))
    exact = [everything(*sample) for sample in samples]
    steps = [2 * max(float(x.abs().max()) for x in column) / 255 for column in zip(*exact, strict=True)]
    moved = [0.0] * len(steps)
    for sample, wanted in zip(samples, exact, strict=True):
        values = []
        for at, step in enumerate(steps):
            value = sample[at] if at < len(sample) else graph.steps[at - len(sample)](values)
            values.append(value + step * (torch.rand(value.shape) - 0.5))
            moved[at] += float((values[at] - wanted[at]).square().mean()) * 12 / len(samples)
    return [max(steps[at], moved[at] ** 0.5) for at in graph.returned]


def check(seed, target):
    graph = RandomGraph(seed)
    samples = [tuple(2 * torch.rand(shape) - 1 for shape in graph.shapes) for _ in range(24)]
    # New values, which are no louder than those of calibration.
    tests = [tuple(torch.lerp(x, y, 0.1) for x, y in zip(*samples[at : at + 2], strict=True)) for at in (0, 2)]
    built = build(graph, None, target, calibrations=samples, tests=tests, int16=seed % 3 == 0 and target in (U55, U85))
    left_out = {each.operator for each in built.method.undelegated_operators}
    assert not left_out or (target == M55 and left_out & {"where", "upsample_bilinear2d"}), (
        built.method.undelegated_operators
    )
    for expected, actual, own in zip(built.expected, built.actual, _steps_of_outputs(graph, samples), strict=True):
        error, step = (expected - actual).abs(), 1e-5 if target == TOSA_FP else own
        # Calibration clips the rare extremes on purpose, so the bound is on all but a hundredth of the values.
        assert error.flatten().quantile(0.99) <= STEPS * step, f"{float(error.max()) / step:.1f} steps off"
        assert error.square().mean().sqrt() <= 2 * step, f"{float(error.square().mean().sqrt()) / step:.1f} steps rms"


if __name__ == "__main__":
    torch.set_num_threads(1)
    failures = 0
    with native.helpers(), warnings.catch_warnings(action="ignore"):
        for seed in range(*map(int, sys.argv[1:3])):
            for target in sys.argv[3:] or TARGETS:
                try:
                    check(seed, target)
                except Exception as error:
                    failures += 1
                    print(
                        f"seed {seed} on {target}: {type(error).__name__}: {str(error)[:300]}".replace("\n", " "),
                        flush=True,
                    )
    raise SystemExit(failures > 0)
