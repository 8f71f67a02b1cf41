"""The interpreter against Arm's own test vectors, and its check of what executing cannot show."""

import struct

import numpy as np
import pytest
import torch
from torch import nn

from armc.pte import ethos_u
from armc.runtime.ethos_u import Interpreter
from armc.runtime.ethos_u.memory import SCRATCH, Span
from armc.runtime.ethos_u.registers import PAYLOAD
from armc.runtime.ethos_u.registers import U55 as REGISTERS
from armc.runtime.ethos_u.stream import StreamFault
from tests.firmware.toolchains import vendor
from tests.runtime.test_interpreter import blob_of
from tests.support import U55, build


def test_arms_vectors_give_arms_bytes_and_keep_the_rules():
    paths = sorted(vendor("golden").glob("*.npz"))
    assert paths
    for path in paths:
        vector = np.load(path)
        source = (1, 1, 1, 1, 1, vector["input"].size, 1, int(vector["input_offset"]), SCRATCH)
        result = (1, 1, 1, 1, 1, vector["expected"].size, 1, int(vector["output_offset"]), SCRATCH)
        commands, weights = vector["commands"].tobytes(), vector["weights"].tobytes()
        blob = ethos_u.pack(commands, weights, int(vector["scratch_bytes"]), [source], [result])
        interpreter = Interpreter(blob, int(vector["fast_scratch_bytes"]))
        interpreter.check_rules()
        assert interpreter([vector["input"]])[0].tolist() == vector["expected"].tolist(), path.name


@pytest.fixture(scope="module")
def blob():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Sigmoid(), nn.Conv2d(32, 16, 3))
    return blob_of(build(model, (1, 16, 8, 8), U55, calibrations=2, int16=True))


def with_every(blob, register, change):
    """`change` takes a command's words, and gives the new ones."""
    commands = bytes(ethos_u.unpack(blob)["cmd_data"])
    at, changed = blob.index(commands) + 32, bytearray(blob)
    while True:
        (code,) = struct.unpack_from("<H", blob, at)
        if code == REGISTERS["OP_STOP"].code:
            return bytes(changed)
        layout = struct.Struct("<HHI" if code & PAYLOAD else "<HH")
        if code == REGISTERS[register].code:
            layout.pack_into(changed, at, *change(*layout.unpack_from(blob, at)))
        at += layout.size


def does_nothing(code, value):
    return REGISTERS["OP_PMU_MASK"].code, 0


@pytest.mark.parametrize(
    ("register", "change", "message"),
    [
        ("OP_DMA_WAIT", does_nothing, "wait for the target of an unfinished DMA"),
        ("OP_KERNEL_WAIT", does_nothing, "its target wait for the .* of an unfinished operation"),
        ("BLOCKDEP", lambda code, value: (code, 3), "a block that BLOCKDEP leaves unfinished"),
        ("IFM_IB_END", lambda code, value: (code, 3), "input gets 1 banks"),
        ("AB_START", lambda code, value: (code, 21), "accumulator gets 1 banks"),
        ("OFM_BLK_DEPTH_M1", lambda code, value: (code, 4), "not made of microblocks"),
        ("WEIGHT0_BASE", lambda code, high, low: (code, high, low + 4), "weights is .* no multiple of 16"),
        ("KERNEL_STRIDE", lambda code, value: (code, value | 0x41), "stride is 4"),
    ],
)
def test_a_broken_rule_is_named(blob, register, change, message):
    Interpreter(blob).check_rules()
    with pytest.raises(StreamFault, match=message):
        Interpreter(with_every(blob, register, change)).check_rules()


def test_interleaved_parts_of_a_tensor_do_not_overlap():
    def channels(first, count):
        return Span(SCRATCH, first, (10, count), (8, 1))

    assert not channels(0, 3).overlaps(channels(3, 5))
    assert channels(0, 4).overlaps(channels(3, 5))
    assert Span(SCRATCH, 72, (10,), (-8,)).overlaps(channels(0, 1))
