"""TensorFlow Lite's LSTM and SVDF. Each gives its result, and then the new values of its variables."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.qparams import QParams
from armc.ir.graph import tied
from armc.ops.prequantized import dequantize_channels
from armc.readers.network import require
from armc.readers.tflite_operators import activated, reads
from armc.readers.tflite_quantization import rounded
from armc.readers.tflite_schema import Operator

# The places of an LSTM's operands. Each group has the input, forget, output and cell gate, in that order.
_INPUT_WEIGHTS, _HIDDEN_WEIGHTS, _BIASES = (1, 2, 4, 3), (5, 6, 8, 7), (12, 13, 15, 14)
_HIDDEN, _CELL = 18, 19
# The integer kernel's own formats: before an activation, and after it.
_Q3_12, _Q0_15 = QParams("int16", 2**-12), QParams("int16", 2**-15)


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator, *operands: Tensor) -> Sequence[Tensor]:
    given = {at for at, tensor in enumerate(op.inputs) if tensor}
    require(
        given == {0, *_INPUT_WEIGHTS, *_HIDDEN_WEIGHTS, *_BIASES, _HIDDEN, _CELL},
        "it has peepholes, a projection, layer norms or coupled gates",
    )
    require(not op.options["DiagonalRecurrentTensors"], "its recurrent weights are diagonal")
    x, hidden, cell = operands[0], operands[_HIDDEN], operands[_CELL]
    input_weight, hidden_weight = _joined(op, operands, _INPUT_WEIGHTS), _joined(op, operands, _HIDDEN_WEIGHTS)
    bias, width = torch.cat([operands[at] for at in _BIASES]), hidden_weight.shape[1]
    hidden_qparams, cell_qparams = op.input(_HIDDEN).qparams, op.input(_CELL).qparams
    activation, limit, layer = op.options["FusedActivationFunction"], op.options["CellClip"], object()

    def stored(role: str, tensor: Tensor, qparams: QParams | None) -> Tensor:
        """In a float file, the steps share each scale that calibration finds, and so the encoded weights."""
        return rounded(tensor, qparams) if cell_qparams else tied(tensor, (layer, role))

    time, outputs = 0 if op.options["TimeMajor"] else 1, []
    for step in x.unbind(time):
        from_input = stored("from input", F.linear(step, input_weight, bias), _Q3_12)
        from_hidden = stored("from hidden", F.linear(hidden, hidden_weight), _Q3_12)
        gates = stored("gates", from_input + from_hidden, _Q3_12)
        write, keep, show = stored("openings", gates[:, : 3 * width].sigmoid(), _Q0_15).chunk(3, 1)
        candidate = stored("candidate", activated(gates[:, 3 * width :], activation), _Q0_15)
        cell = stored("kept", keep * cell, cell_qparams) + stored("news", write * candidate, cell_qparams)
        cell = stored("cell", cell.clamp(-limit, limit) if limit > 0 else cell, cell_qparams)
        hidden = stored("hidden", show * stored("squashed", activated(cell, activation), _Q0_15), hidden_qparams)
        outputs.append(hidden)
    return torch.stack(outputs, time), hidden, cell


def _joined(op: Operator, operands: Sequence[Tensor], places: Sequence[int]) -> Tensor:
    """The four gates' weights as one, with the scales that each came with."""
    codes, scales = [], []
    for weight in map(op.input, places):
        if weight.values is None or weight.scales is None or weight.zero_points is None:
            return torch.cat([operands[at] for at in places])
        codes.append(weight.values - weight.zero_points[:, None])
        scales.append(weight.scales.expand(len(weight.values)))
    return dequantize_channels(torch.cat(codes), torch.cat(scales), None, axis=0)


@reads("SVDF")
def svdf(
    op: Operator, x: Tensor, feature_weight: Tensor, time_weight: Tensor, bias: Tensor | None, state: Tensor
) -> Sequence[Tensor]:
    """A layer without a bias, and then a filter over its last results."""
    filters, memory = time_weight.shape
    rank, qparams = op.options["Rank"], op.input(4).qparams
    # Nothing else reads the variable, so it can have its channels last, as the filter wants them.
    older = state.reshape(-1, memory, filters)[:, 1:]
    newest = rounded(F.linear(x, feature_weight), qparams)
    history = rounded(torch.cat([older, newest[:, None]], 1), qparams)
    result = F.conv1d(history.mT, time_weight.reshape(-1, rank, memory), bias, groups=filters // rank)
    return result.squeeze(-1), history.reshape(state.shape)
