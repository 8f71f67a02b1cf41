"""--weights, arguments after the colon, and src/ layouts."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import armc
from armc.cli import status_of
from armc.core.errors import ArmcError, UsageError
from armc.frontend.locate import ModelFile
from armc.frontend.model import load_model
from tests.support import TOSA_FP

NET = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=2, *, width=3):
        super().__init__(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, classes))

class Trained(nn.Linear):
    def __init__(self):
        super().__init__(4, 2, bias=False)
        self.load_state_dict({"weight": torch.ones(2, 4)})
"""


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(NET)


def trained():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).eval()


def loaded(text="net.py:Net(5)", weights=None):
    file = ModelFile.parse(text)
    return load_model(file.path, file.name, ["1x4"], weights and Path(weights))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Hyperparameters(dict):
    pass


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def lightning(state, path):
    others = Hyperparameters(args=argparse.Namespace(data=Path("data")), best=np.float64(1), trap=Trap(), seen={1})
    state = prefixed("model._orig_mod.", state) | {"loss.weight": torch.ones(5)}
    torch.save({"epoch": 3, "state_dict": state, "hyper_parameters": others, "optimizer_states": [{}]}, path)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lightning,
        lambda state, path: torch.save({"net": prefixed("module.", state)}, path, pickle_protocol=4),
        lambda state, path: torch.save({"model": state, "x": Trap()}, path, _use_new_zipfile_serialization=False),
    ],
)
def test_each_kind_of_checkpoint_loads_and_runs_no_code(save):
    state = trained().state_dict()
    save(state, "weights")
    model = loaded(weights="weights")
    torch.testing.assert_close(model.module.state_dict(), state, rtol=0, atol=0)
    assert not model.remarks.warnings and not Path("sprung").exists()


def test_the_command_compiles_the_trained_weights():
    module, x = trained(), torch.randn(1, 4)
    lightning(module.state_dict(), "last.ckpt")
    flags = ["--weights", "last.ckpt", "--inputs", "1x4", "-t", TOSA_FP, "--strict"]
    assert status_of(["compile", "net.py:Net(classes=5, width=3)", *flags]) == 0
    torch.testing.assert_close(armc.load("net.pte").run("forward", x)[0], module(x).detach())


def test_keys_that_do_not_match_are_named():
    state = trained().state_dict()
    state["head.bias"] = state.pop("0.bias")
    torch.save(state, "w.pth")
    with pytest.raises(ArmcError) as refusal:
        loaded("net.py:Net", "w.pth")
    assert str(refusal.value).splitlines()[1:] == [
        "missing from the file: 0.bias",
        "not in the model: head.bias",
        "2.weight is [5, 3] in the file and [2, 3] in the model, 2.bias is [5] in the file and [2] in the model",
    ]


def test_a_second_set_of_weights_is_named():
    state = trained().state_dict()
    torch.save({"ema": trained().state_dict(), "model": state}, "w.pth")
    model = loaded(weights="w.pth")
    assert torch.equal(model.module[0].weight, state["0.weight"])
    assert model.remarks.warnings == ["w.pth has several sets of weights: armc took model, and not ema"]


def test_a_file_that_holds_no_weights_is_refused():
    torch.save(trained(), "whole.pt")
    Path("cut.pt").write_bytes(Path("whole.pt").read_bytes()[:500])
    for name, message in [("whole.pt", "holds no state dict"), ("cut.pt", "is damaged"), ("none.pt", "no file")]:
        with pytest.raises(ArmcError, match=message):
            loaded(weights=name)


def test_a_class_with_random_weights_gets_a_warning():
    assert "--weights" in loaded().remarks.warnings[0]
    assert not loaded("net.py:Trained").remarks.warnings


@pytest.mark.parametrize("call", ["Net(classes=four)", "Net(len('ab'))", "Net(**{})", "Net(", "a.Net"])
def test_arguments_are_literals(call):
    with pytest.raises(UsageError, match="literal"):
        loaded(f"net.py:{call}")


@pytest.mark.parametrize(
    ("package", "file", "prefix", "has_init"),
    [
        ("kws_a", "deploy/model.py", "", True),
        ("kws_b", "src/kws_b/models/small.py", "", False),
        ("kws_c", "src/kws_c/kws_c.py", "", True),
        ("kws_d", "tools/deploy/model.py", "src.", False),
    ],
)
def test_a_src_layout_imports_as_its_package_does(package, file, prefix, has_init):
    files = {"pyproject.toml": "", f"src/{package}/layers.py": NET, file: f"from {prefix}{package}.layers import Net"}
    if has_init:
        files[f"src/{package}/__init__.py"] = ""
    for name, text in files.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)
    assert loaded(f"project/{file}:Net(7)").module[2].out_features == 7
