"""Each portable kernel that moves data, in C and in PyTorch."""

import numpy as np
import torch

from tests.firmware.portable_calls import in_c

aten = torch.ops.aten
X = torch.arange(120.0).reshape(2, 4, 3, 5) * 3.3 - 150
CODES, ROW, CUBE = X.to(torch.int8), X[0, 0].short(), X[None].long()
PICKS, SIGNED = torch.tensor([2, 0, 2]), torch.tensor([[-1], [1]])
GRID = torch.tensor([[[[1, 0], [2, 1]]], [[[0, 2], [1, 0]]]])

CALLS = [
    (aten.clone.default, X),
    (aten.alias.default, CODES),
    *((aten._to_copy.default, x, {"dtype": to}) for x in (X, CODES) for to in (torch.bool, torch.uint8, torch.int64)),
    (aten._to_copy.default, X > 0, {"dtype": torch.float32}),
    (aten.expand.default, CODES[:, :1, :, :1], [2, 2, 3, -1, 4]),
    (aten.view.default, X, [8, 15]),
    (aten.unsqueeze.default, ROW, 1),
    (aten.squeeze.dim, CUBE, 0),
    (aten.squeeze.dims, CUBE, [0]),
    (aten.slice.Tensor, CODES, -1, -4, 2**62, 2),
    (aten.slice.Tensor, X, 1, None, 3),
    (aten.select.int, X, 2, -1),
    (aten.narrow_copy.default, X, 1, -3, 2),
    (aten.slice_scatter.default, X, -X[..., :2], 3, 1, 5, 2),
    (aten.select_scatter.default, X, -X[:, 0], 1, 2),
    (aten.split_with_sizes.default, CODES, [1, 3], 1),
    (aten.split.Tensor, X, 2, -1),
    (aten.unbind.int, CODES, 2),
    (aten.stack.default, [X, -X], -2),
    (aten.cat.default, [CODES, CODES[:, :, :1], -CODES], -2),
    (aten.as_strided.default, ROW, [3, 2], [4, 3], 1),
    (aten.unfold.default, X, 3, 2, 2),
    (aten.diagonal.default, X, 1, 1, -1),
    (aten.diagonal.default, X, -1, 3, 2),
    (aten.pixel_shuffle.default, CODES, 2),
    (aten.pixel_unshuffle.default, X.reshape(1, 2, 6, 10), 2),
    (aten.permute.default, CUBE, [3, 0, -1, 1, 2]),
    (aten.transpose.int, CODES, -1, 1),
    (aten.t.default, ROW),
    (aten.flip.default, X, [0, -1]),
    (aten.repeat.default, ROW, [2, 2, 3]),
    (aten.constant_pad_nd.default, X, [1, 2, -1, 3, 0, -2], 1.5),
    (aten.constant_pad_nd.default, CODES, [0, 0, 2, 0], -7),
    (aten.reflection_pad1d.default, X[0], [3, 1]),
    (aten.reflection_pad2d.default, X, [2, -1, 1, 2]),
    (aten.reflection_pad3d.default, X, [1, 0, 0, 1, 2, 2]),
    (aten.replication_pad1d.default, X[0], [-1, 7]),
    (aten.replication_pad2d.default, X, [2, 0, 1, 2]),
    (aten.replication_pad3d.default, X, [1, 0, 0, 1, 2, 2]),
    (aten.roll.default, CODES, [2, -1, 1], [1, -1, 3]),
    (aten.upsample_nearest2d.vec, X, [7, 4], None),
    (aten.upsample_nearest2d.vec, X, None, [1.7, 2.0]),
    (aten.index_select.default, X, -2, PICKS.int()),
    (aten.index_select.default, ROW, 1, torch.tensor(4)),
    (aten.embedding.default, ROW, GRID),
    (aten.index.Tensor, X, [None, SIGNED, PICKS]),
    (aten.index.Tensor, CODES, [None, PICKS, None, SIGNED]),
    (aten.index_put.default, X, [None, None, SIGNED[:, 0]], -X[:, :, :2]),
    (aten.index_put.default, X, [SIGNED[:1], None, PICKS[:2]], -X[0, :, 0]),
    (aten.gather.default, CODES, 2, GRID),
    (aten.scatter.src, X, -1, GRID, -X),
    (aten.scatter.value, X, 3, GRID, 0.5),
]


def test_every_one_gives_pytorchs_bytes(tmp_path):
    for call, in_torch, actual, _ in in_c(CALLS, tmp_path).results:
        np.testing.assert_array_equal(actual, in_torch, str(call), strict=True)
