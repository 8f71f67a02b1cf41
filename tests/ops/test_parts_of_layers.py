"""What a layer says of its patches and of a band of its rows, against its own results."""

import pytest
import torch

from armc.ir.graph import Input, Node
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.kernels import Window
from armc.ops.pooling import AvgPool, MaxPool


def layer(kind, shape, **settings):
    random = torch.Generator().manual_seed(0)
    return kind(torch.randn(shape, generator=random), torch.randn(shape[0], generator=random), **settings)


LAYERS = [
    layer(Conv, (5, 3, 2, 4), window=Window((2, 1), (1, 0, 0, 1))),
    layer(Conv, (6, 3, 3, 2), window=Window((1, 2), (2, 2, 1, 1), (2, 1)), groups=2),
    layer(Conv, (4, 3, 3, 1), window=Window(pad=(1, 1, 1, 1)), groups=4),
    layer(Linear, (3, 1, 1, 4)),
]
TRANSPOSED = layer(ConvTranspose, (3, 4, 3, 4), window=Window((2, 2), (1, 1, 0, -1)))
POOLS = [kind((3, 3), Window((2, 2), (1, 1, 1, 1))) for kind in (MaxPool, AvgPool)]
PICTURES = torch.randn(3, 2, 11, 7, 4, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("op", [*LAYERS, TRANSPOSED])
def test_patches_times_weights_are_the_results(op):
    results = torch.stack([op.evaluate(x) for x in PICTURES]).flatten(0, -2)
    rows = torch.arange(0, len(results), 3)
    weight = op.weight.reshape(op.groups, len(op.weight) // op.groups, -1)
    products = (weight @ op.patches(PICTURES, rows).mT).flatten(0, 1).T
    torch.testing.assert_close(products + op.bias, results[rows])


@pytest.mark.parametrize("op", [*LAYERS, *POOLS])
def test_a_band_gives_the_same_rows(op):
    node = op.on(Node(Input("x"), (), PICTURES[0]))
    height = node.shape[1]
    for rows in (range(2), range(2, 4), range(height - 1, height), range(height)):
        band, read = op.on_rows(node, rows)
        torch.testing.assert_close(band.evaluate(PICTURES[0][:, read]), node.example[:, rows])
