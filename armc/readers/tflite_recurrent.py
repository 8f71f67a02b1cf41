"""TensorFlow Lite's LSTM and SVDF. Each gives its result, and then the new values of its variables."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from ethosu.vela.tflite.ActivationFunctionType import ActivationFunctionType
from torch import Tensor

from armc.core.qparams import QParams
from armc.ir.graph import tied
from armc.readers.network import require
from armc.readers.tflite_operators import activated, reads
from armc.readers.tflite_quantization import rounded
from armc.readers.tflite_schema import Operator

# The places of an LSTM's operands. The first three are each followed by those of the forget, cell and output gate.
_INPUT_WEIGHT, _HIDDEN_WEIGHT, _BIAS, _HIDDEN, _CELL = 1, 5, 12, 18, 19
_PLAIN_LSTM = {*range(9), *range(_BIAS, _BIAS + 4), _HIDDEN, _CELL}
# The integer kernel's own formats: before an activation, and after it.
_Q3_12, _Q0_15 = QParams("int16", 2**-12), QParams("int16", 2**-15)
_STEPS_AT_ONCE = 4  # that share one read of the input weights. More would take more scratch.


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator, *operands: Tensor) -> Sequence[Tensor]:
    given = {at for at, tensor in enumerate(op.inputs) if tensor}
    require(given == _PLAIN_LSTM, "it has peepholes, a projection, layer norms or coupled gates")
    require(not op.options["DiagonalRecurrentTensors"], "its recurrent weights are diagonal")
    x, hidden, cell = operands[0], operands[_HIDDEN], operands[_CELL]
    hidden_qparams, cell_qparams = op.input(_HIDDEN).qparams, op.input(_CELL).qparams
    activation, limit, layer = op.options["FusedActivationFunction"], op.options["CellClip"], object()

    def stored(role: str, tensor: Tensor, qparams: QParams | None) -> Tensor:
        """In a float file, the steps share each scale that calibration finds, and so the encoded weights."""
        return rounded(tensor, qparams) if cell_qparams else tied(tensor, (layer, role))

    def squashed(role: str, tensor: Tensor) -> Tensor:
        if not cell_qparams or activation != ActivationFunctionType.TANH:
            return stored(role, activated(tensor, activation), _Q0_15)
        # An NPU holds one 16-bit table at a time, and loading another takes longer than a small layer does.
        return rounded(rounded(rounded(2 * tensor, _Q3_12).sigmoid(), _Q0_15) * 2 - 1, _Q0_15)

    def projections(block: Tensor, gate: int) -> Sequence[Tensor]:
        projected = F.linear(block, operands[_INPUT_WEIGHT + gate], operands[_BIAS + gate])
        return stored(f"from input {gate}", projected, _Q3_12).unbind(time)

    def gate(number: int, from_input: Tensor) -> Tensor:
        from_hidden = stored(f"from hidden {number}", F.linear(hidden, operands[_HIDDEN_WEIGHT + number]), _Q3_12)
        total = stored(f"gate {number}", from_input + from_hidden, _Q3_12)
        return squashed("candidate", total) if number == 2 else stored(f"opening {number}", total.sigmoid(), _Q0_15)

    time, outputs = 0 if op.options["TimeMajor"] else 1, []
    for block in x.split(_STEPS_AT_ONCE, time):
        for step in zip(*(projections(block, number) for number in range(4)), strict=True):
            write, keep, candidate, show = (gate(number, from_input) for number, from_input in enumerate(step))
            cell = stored("kept", keep * cell, cell_qparams) + stored("news", write * candidate, cell_qparams)
            cell = stored("cell", cell.clamp(-limit, limit) if limit > 0 else cell, cell_qparams)
            hidden = stored("hidden", show * squashed("squashed", cell), hidden_qparams)
            outputs.append(hidden)
    return torch.stack(outputs, time), hidden, cell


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
