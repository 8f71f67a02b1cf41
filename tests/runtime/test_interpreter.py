"""`build` holds every Ethos-U program to TOSA's reference model. These reach what few models do."""

import random
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc import native
from armc.pte import ethos_u, reader
from armc.runtime.ethos_u import Interpreter
from armc.runtime.ethos_u.stream import StreamFault
from armc.targets import TARGETS
from armc.targets.vela import Vela
from tests.support import U55, U85, build


def blob_of(built):
    return bytes(reader.read(built.program.data)[0].delegates[0].blob)


def seen(built, key, *kinds):
    return {op[key] for op in Interpreter(blob_of(built)).operations if op.name in kinds}


def every_kind_of_kernel():
    return nn.Sequential(
        nn.Conv2d(5, 37, (3, 10), (1, 2), (1, 4)),
        nn.Conv2d(37, 37, (9, 3), (2, 1), (4, 2), (1, 2), groups=37),
        nn.SiLU(),
        nn.Conv2d(37, 150, 1),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.Conv2d(150, 70, 2),
        nn.MaxPool2d(2),
    )


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("target", [each.name for each in TARGETS if each.npu])
def test_every_size_orders_its_weights_in_its_own_way(target, int16):
    built = build(every_kind_of_kernel(), (1, 5, 14, 16), target, int16=int16, calibrations=4)
    assert built.is_whole and built.snr_db > 25 and not any("barrier" in name for name in built.method.rewrites)


@pytest.mark.parametrize("target", [U85, "ethos-u85-1024"])
@pytest.mark.parametrize("levels", [3, 15, 255])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_fast_and_sparse_weights(target, levels, is_sparse, monkeypatch):
    monkeypatch.setattr(
        Vela, "compile", lambda vela, tosa, tables=False: replace(vela, fast_decoder=True)._run(tosa, tables)
    )
    layer = nn.Linear(256, 256, bias=False)
    layer.weight.data = torch.randint(-(levels // 2), levels // 2 + 1, (256, 256)) / levels
    layer.weight.data[:, ::2] *= not is_sparse
    built = build(layer, (64 if is_sparse else 1, 256), target, calibrations=4)
    assert built.is_whole and built.snr_db > 25
    assert is_sparse or seen(built, "WEIGHT_FORMAT.is_fast", "OP_CONV") == {1}
    assert seen(built, "WEIGHT_FORMAT.is_sparse", "OP_CONV") == {is_sparse}


@pytest.mark.parametrize("target", [U55, U85])
def test_stripes_run_through_rolling_buffers(target):
    model = nn.Sequential(nn.Conv2d(16, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 16, 3, 1, 1))
    built = build(model, (1, 16, 32, 32), target, calibrations=2, optimise="Size")
    assert built.is_whole and seen(built, "IFM_BASE2", "OP_CONV") != {0}


def test_the_u85_resizes_gathers_and_ranks():
    def model(x, rows):
        larger = F.interpolate(x, (9, 11), mode="bilinear")
        return larger, x[0, 0][rows], (x + 9 * torch.eye(6)).argmax(-1)

    built = build(model, lambda: (torch.rand(1, 16, 6, 6), torch.randint(6, (3,))), U85)
    assert built.is_whole and built.snr_db > 30


@pytest.fixture(scope="module")
def small():
    with native.helpers():
        return blob_of(build(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh()), (1, 16, 6, 6), U55))


def with_command(blob, code, change):
    """The blob with the first command of this code changed."""
    commands = ethos_u.unpack(blob)["cmd_data"]
    start = blob.index(bytes(commands)) + 32
    at = next(at for at in range(start, len(blob), 4) if struct.unpack_from("<H", blob, at)[0] == code)
    return blob[:at] + change + blob[at + len(change) :]


def run(blob):
    interpreter = Interpreter(blob)
    return interpreter([np.zeros(span.shape, np.uint8) for span in interpreter.inputs])


@pytest.mark.parametrize(
    ("code", "change", "message"),
    [
        (0x4000, struct.pack("<HHI", 0x4000, 0, 10**6), "leaves the .* bytes of the scratch"),
        (0x10F, struct.pack("<HH", 0x10F, 2), "bytes of the fast scratch that nothing wrote"),
        (0x11F, struct.pack("<HH", 0x11F, 0), "writes to the constants"),
        (0x125, struct.pack("<HH", 0x125, 3), "own tanh or sigmoid in int8, which armc does not execute"),
        (0x125, struct.pack("<HH", 0x7FF, 0), "unknown command 0x07ff"),
        (0x4021, struct.pack("<HHI", 0x4021, 0, 16), "weights cannot be decoded"),
    ],
)
def test_a_fault_is_named(small, code, change, message):
    with pytest.raises(StreamFault, match=message):
        run(with_command(small, code, change))


@pytest.mark.parametrize("target", [U55, U85])
def test_a_damaged_blob_gets_one_line(target):
    blob, rng, faults = blob_of(build(every_kind_of_kernel()[:3], (1, 5, 6, 8), target)), random.Random(0), set()
    commands = ethos_u.unpack(blob)["cmd_data"]
    for trial in range(300):
        damaged = bytearray(blob)
        damaged[rng.randrange(len(blob) if trial % 30 == 0 else 64 + len(commands))] = rng.randrange(256)
        try:
            run(bytes(damaged))
        except StreamFault as fault:
            faults.add(str(fault))
    assert len(faults) > 20 and not any("\n" in each for each in faults)


def test_it_needs_no_torch():
    code = "import sys, armc.runtime.ethos_u, armc.tosa.evaluate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
