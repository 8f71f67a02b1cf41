"""A model that torch.export refuses gets its line and a remedy."""

import pytest
import torch

import armc
from tests.support import U55, Function


def branches(x):
    return x if x.sum() > 0 else -x


def repeats(x):
    for _ in range(x.argmax()):
        x = x * 2
    return x


def slices(x):
    return x[: int(x.argmax())].sum()


def leaves_torch(x):
    return torch.from_numpy(x.numpy() ** 2)


def writes_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda y: y.add_(1) * 2, lambda y: y * 2, (x * 3,))


def has_unlike_branches(x):
    return torch.cond(x.sum() > 0, lambda: (x * 2, x * 3), lambda: x * 2, ())


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (branches, "torch.cond"),
        (repeats, "torch.while_loop"),
        (slices, "Shapes are static"),
        (leaves_torch, "torch's operators"),
        (writes_in_a_branch, "Return the new value"),
        (has_unlike_branches, "same number of tensors"),
    ],
)
def test_the_error_has_the_line_and_the_remedy_and_no_graph(function, remedy, capsys):
    with pytest.raises(armc.ArmcError) as raised:
        armc.compile(Function(function), torch.ones(4), U55)
    cause, advice = str(raised.value).splitlines()
    assert cause.startswith(f"test_export_errors.py:{function.__code__.co_firstlineno + 1}: ") and remedy in advice
    assert "def forward" not in "".join(capsys.readouterr())
