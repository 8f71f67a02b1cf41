"""One model for each of Vela's faults. When an upgrade mends one, its test fails, and the workaround can go."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.backends import delegates, lower, stream_check
from armc.core.errors import Refusal
from armc.tosa import workarounds
from armc.tosa.autotuner import Autotuner
from tests.support import U55, U85, Function, build


@dataclass
class Fault:
    workaround: str
    target: str
    make: object
    inputs: object
    int16: bool = False
    form: str = ""  # that has to be chosen for the fault to show

    def __str__(self):
        return f"{self.workaround} on {self.target}"


def tied_layers():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight, first.bias.data = first.weight, 8 * first.bias.data
    second.bias.data = first.bias.data.flip(0)
    return Function(lambda a, b, x: torch.cat([a(x), b(x)], 1), first, second)


def after_a_slice(layer):
    return Function(lambda first, last, x: last(first(x)[..., 1:6]), nn.Conv2d(16, 16, 1), layer)


def with_mask(*shape, mask):
    return lambda: (torch.randn(shape), torch.rand(mask) > 0.4)


def with_integers(*shape, integers, high):
    return lambda: (torch.randn(shape), torch.randint(high, integers))


def rotary(x, position):
    return x * (position.float() * torch.logspace(0, -2, 8)).cos()


def twice_masked(x, y, keep):
    rows = keep.any(-1, keepdim=True).float()
    return x.tanh() * rows, y.tanh() * rows


def negated_half(layer, x):
    y = layer(x)
    return torch.where(y[:, 17:] < 0, y[:, :17].abs(), y[:, 17:]), y


def outer_sum(x):
    row = x.tanh()
    return row + row[:, None]


def select_beside_softmax(x, y):
    return x.softmax(0), torch.where(torch.arange(8)[:, None] > 3, x, y[..., None])


def joined(layer):
    return Function(lambda a, b, x, y: torch.cat([b(y), a(x)], 1), layer, nn.Conv2d(16, 16, 1))


PICTURE = (1, 16, 12, 12)
FAULTS = [
    *(Fault("tied biases", target, tied_layers, (4, 16)) for target in (U55, U85)),
    Fault("lost clamp", U85, lambda: torch.mul, with_mask(4, 16, mask=(4, 16)), int16=True),
    Fault("wrapping cast", U55, lambda: rotary, with_integers(4, 8, integers=(4, 1), high=500)),
    Fault("flooring shift", U55, lambda: lambda x, n: x >> 3, lambda: (torch.randint(-99, 99, (32,)),) * 2),
    Fault("minimum", U55, lambda: torch.amin, (17, 4, 4)),
    Fault("sliced reduction", U55, lambda: lambda x: x[:, 1:11].softmax(0), (6, 12, 3)),
    Fault("sliced reduction", U85, lambda: lambda x: x[..., 1:11].amax(-1), (6, 12, 13), form="extreme"),
    *(
        Fault(
            "sliced window", target, lambda: after_a_slice(nn.Conv2d(16, 16, 3, 1, 3, 3)), PICTURE, form="convolution"
        )
        for target in (U55, U85)
    ),
    Fault("select", U85, lambda: select_beside_softmax, [(4, 2, 8, 8, 3), (4, 2, 8, 8)]),
    Fault(
        "shared rescale", U85, lambda: twice_masked, lambda: (*torch.randn(2, 2, 16, 8), torch.rand(1, 16, 16) > 0.9)
    ),
    Fault("sliced product", U55, lambda: torch.matmul, [(6, 32, 32), (6, 32, 8)], form="matmul in parts, 3 at a time"),
    Fault(
        "joined reduction",
        U55,
        lambda: lambda x: torch.cat([x[..., :1], x.amax(-1, True)], -1),
        (6, 7, 8),
        form="extreme",
    ),
    Fault(
        "joined reduction",
        U85,
        lambda: lambda x: torch.cat([x[..., :1], x.amax(-1, True)], -1),
        (6, 7, 8),
        form="extreme",
    ),
    Fault(
        "joined transposed convolution",
        U55,
        lambda: joined(nn.ConvTranspose2d(16, 16, 3, 2, 1, 1)),
        [(1, 16, 6, 6), PICTURE],
        form="transposed convolution",
    ),
    Fault("rescale between joins", U85, lambda: lambda x, y: torch.cat([y, 3 * F.pad(x, (1, 2))]), [(4, 5), (4, 8)]),
    Fault(
        "wide rescale of a part",
        U55,
        lambda: lambda x, keep: x * keep.expand(x.shape).float(),
        with_integers(2, 16, 32, integers=(1, 16, 1), high=2),
        form="repeat by concatenation",
    ),
    Fault("double broadcast", U55, lambda: outer_sum, (16,)),
    Fault(
        "table past the end",
        "ethos-u55-32",
        lambda: lambda x: F.silu(y := x.mT.flatten()) + y,
        (2, 35, 2),
        form="transpose",
    ),
    *(
        Fault("lost output", npu, lambda: lambda q, k: (q @ (k := k.tanh()).mT, k), [(1, 2, 8, 16)] * 2)
        for npu in (U55, U85)
    ),
    Fault(
        "mask that leaves",
        U85,
        lambda: lambda x, y: (torch.where(mask := x > 0, x, y), mask),
        lambda: (torch.randn(4, 16).sign(), torch.randn(4, 16)),
    ),
    Fault("tall window", U55, lambda: nn.Conv2d(16, 16, (100, 3)), (1, 16, 104, 8)),
    Fault("sum of bricks", "ethos-u65-512", lambda: nn.Sequential(nn.Linear(32, 48), nn.Softmax(-1)), (1, 16, 32)),
    Fault("computed scalar", U55, lambda: torch.mul, lambda: (torch.randn(1, 32, 32, 16), torch.rand(1) + 0.5)),
    Fault(
        "scatter with no wait",
        U85,
        lambda: lambda cache, at, row: cache.index_copy(0, at, row)[8:] * row,
        lambda: (torch.randn(16, 64), torch.randint(8, 16, (1,)), torch.randn(1, 64)),
    ),
    Fault("two tables in a chain", U85, lambda: lambda x, y: (x.tanh() * y).sigmoid(), [(4, 16)] * 2, int16=True),
    Fault("wide rescale of a slice", U55, lambda: Function(negated_half, nn.Linear(8, 34)), (1, 8), int16=True),
    Fault("empty input", U85, lambda: nn.Conv2d(16, 16, 2, 1, 1, 3), (1, 16, 2, 2), form="convolution"),
]


@pytest.fixture
def caught(monkeypatch):
    """What the checks of a delegate's outputs and of its command stream have found."""
    found, original = [], stream_check.Miscompiled.__init__
    monkeypatch.setattr(
        stream_check.Miscompiled, "__init__", lambda self, why: found.append(why) or original(self, why)
    )

    def compiled(*args):
        try:
            return delegates.compile_tosa(*args)
        except Refusal as refusal:
            found.append(refusal)
            raise

    monkeypatch.setattr(lower, "compile_tosa", compiled)
    return found


def built_with(fault, monkeypatch):
    choose = Autotuner._choose
    monkeypatch.setattr(
        Autotuner,
        "_choose",
        lambda self, forms, *rest: (fault.form, []) if fault.form in forms else choose(self, forms, *rest),
    )
    built = build(fault.make(), fault.inputs, fault.target, int16=fault.int16, calibrations=32)
    assert built.snr_db > 25
    return built


def test_every_workaround_has_its_model():
    assert {each.name for each in workarounds.WORKAROUNDS} == {fault.workaround for fault in FAULTS}


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_known_fault_costs_no_trial(fault, caught, monkeypatch):
    assert built_with(fault, monkeypatch).is_whole
    assert caught == []


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_without_its_workaround_the_fault_is_caught_and_the_program_is_still_right(fault, caught, monkeypatch):
    monkeypatch.setattr(workarounds, "WORKAROUNDS", [x for x in workarounds.WORKAROUNDS if x.name != fault.workaround])
    method = built_with(fault, monkeypatch).method
    assert caught, "Vela no longer has this fault"
    assert all(
        each.reason.startswith(("Vela miscompiles it", "it only moves")) for each in method.undelegated_operators
    )
    assert all(each.checked_inputs for each in method.delegates)


def test_the_check_tries_the_whole_range_of_an_unsigned_input(monkeypatch):
    probes, evaluate = [], stream_check.evaluate
    monkeypatch.setattr(stream_check, "evaluate", lambda graph, x: probes.append(x[0]) or evaluate(graph, x))
    pixels = torch.arange(256, dtype=torch.uint8)
    build(lambda x: x // 2, lambda: (pixels,), calibrations=1)
    assert probes[0].min() < 16 and probes[0].max() > 240 and probes[1].ravel().tolist() == pixels.tolist()


@pytest.mark.parametrize("bits", [0, 1, 7, 30, 31])
def test_a_computed_shift_floors(bits):
    def sample():
        return torch.tensor([-(2**27), -9, -1, 0, 1, 9, 2**27]), torch.tensor([bits])

    built = build(torch.bitwise_right_shift, sample, U55, calibrations=1)
    assert built.is_whole and torch.equal(built.actual[0], built.expected[0])


def test_a_recurrent_layer_stores_its_bias_once():
    def size(steps):
        return len(build(nn.GRU(8, 64), (steps, 1, 8), U55, calibrations=4, strip=True).program.data)

    assert size(16) - size(8) < 8 * 10 * 3 * 64  # ten bytes for each gate's bias and scale
