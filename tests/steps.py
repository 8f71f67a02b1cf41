"""The rule for samples that we did not choose: delegated and within so many steps, or refused with a reason."""

import torch
from torch.utils._pytree import tree_leaves

import armc
from armc.core.errors import InternalError
from armc.core.qparams import QParams
from armc.ops.prequantized import fake_quantize
from tests.support import executor_of, snr_db

FLOAT_DB = 70


def _quantized_alone(x):
    """Or else rounding could take a divisor nearer to zero than calibration ever saw it."""
    finite = x.nan_to_num(0, 0, 0)
    return torch.where(x.isfinite(), fake_quantize(x, QParams.covering(float(finite.min()), float(finite.max()))), x)


def outcome(module, inputs, target, steps, exported=None):
    """ "delegated", "on the CPU" or "refused". Anything else is an AssertionError or a crash.

    The inputs are int8, and PyTorch gets the values that the program does, so only the operator's own error counts.
    """
    is_float = "FP" in target
    inputs = tuple(_quantized_alone(x) if x.is_floating_point() and x.numel() and not is_float else x for x in inputs)
    try:
        program = armc.compile(exported or module, inputs, target, int_io=not is_float, verify=False)
    except InternalError:
        raise
    except armc.ArmcError as error:
        assert len(str(error)) > 20
        return "refused"
    method = program.report.main
    assert all(each.reason for each in method.undelegated_operators)
    stored, real = [], []
    for port, x in zip(method.inputs, inputs, strict=True):
        codes = (x / port.scale).round().add(port.zero_point).clamp(-128, 127) if port.scale else x
        stored.append(codes.to(getattr(torch, port.dtype)))
        real.append((codes - port.zero_point) * port.scale if port.scale else x)
    results = executor_of(program)(stored)
    unrounded, expected = (tree_leaves(module(*(x.clone() for x in each))) for each in (inputs, real))
    for port, ours, theirs, calibrated in zip(method.outputs, results, expected, unrounded, strict=True):
        assert ours.shape == theirs.shape
        defined = theirs.isfinite() & calibrated.isfinite()
        if not theirs.is_floating_point():
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), f"{port.name} differs"
        elif not defined.any():
            continue
        elif is_float:
            assert (
                torch.allclose(ours[defined], theirs[defined].float(), atol=1e-5)
                or snr_db(theirs[defined], ours[defined]) > FLOAT_DB
            )
        else:
            low, high = ((code - port.zero_point) * port.scale for code in (-128, 127))
            peak = calibrated[defined].abs().max()
            assert max(-low, high) >= 0.5 * peak, f"{port.name} is clipped to {low:.3g}..{high:.3g}, of {peak:.3g}"
            error = ((ours.double() - port.zero_point) * port.scale - theirs.clamp(low, high))[defined].abs().max()
            # A result that is tiny beside its operands, as when they cancel, is held to their steps.
            step = max([port.scale, *(each.scale for each in method.inputs if each.scale and steps > 1)])
            assert error <= steps * step, f"{port.name} is {error / step:.1f} steps off"
    return "delegated" if method.fully_delegated else "on the CPU"
