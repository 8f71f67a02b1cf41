import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import armc
from armc.core.errors import ArmcError
from tests.support import U55, Function, build


def sample():
    return torch.randn(2, 5, 4), torch.randint(1, 6, (2,)).sort(descending=True).values


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_is_refused_with_the_lines_to_write(is_sorted):
    def packed(layer, x, lengths):
        return layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted))[1][0]

    with pytest.raises(ArmcError, match=r"(?s)pack_padded_sequence.*lengths - 1.*torch.where"):
        armc.compile(Function(packed, nn.GRU(4, 8, batch_first=True)), sample(), U55)


def test_the_line_for_one_direction_gives_the_last_state():
    def padded(layer, x, lengths):
        return layer(x)[0][torch.arange(len(lengths)), lengths - 1]

    layer, (x, lengths) = nn.GRU(4, 8, batch_first=True), sample()
    wanted = layer(pack_padded_sequence(x, lengths, batch_first=True))[1][0]
    torch.testing.assert_close(padded(layer, x, lengths), wanted)
    built = build(Function(padded, layer), sample, U55, calibrations=32)
    assert built.is_whole and built.snr_db > 25
