import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import armc
from armc.core.remarks import Remarks
from armc.data.reader import Reader
from armc.data.slots import Slot
from tests.support import U55

torch.manual_seed(0)
MODEL, CLEAN = nn.Conv2d(3, 4, 3), np.random.default_rng(0).normal(size=(12, 1, 3, 6, 5)).astype(np.float32)
LABELS = np.arange(12)


def compiled(calibration, **options):
    return armc.compile(MODEL, torch.zeros(1, 3, 6, 5), U55, calibration=calibration, **options)


def saved(path, save, *args, **kwargs):
    save(*((*args, path) if save is torch.save else (path, *args)), **kwargs)
    return path


def folder(path, strays=False):
    for index, sample in enumerate(CLEAN):
        np.save(path / f"frame_{index}.npy", sample[0])
    if strays:
        (path / "README.txt").write_text("frames")
        (path / "._frame_0.npy").write_bytes(b"\0\5\26\7")
        np.save(path / "labels.npy", LABELS)
    return path


SOURCES = {
    "float64": lambda _: [(sample.astype(np.float64),) for sample in CLEAN],
    "generator": lambda _: (torch.from_numpy(sample) for sample in CLEAN),
    "function": lambda _: lambda: iter(CLEAN),
    "dicts with labels": lambda _: [{"input": x, "label": y} for x, y in zip(CLEAN, LABELS, strict=True)],
    "inputs and labels": lambda _: (CLEAN[:, 0], LABELS),
    "data loader": lambda _: DataLoader(
        TensorDataset(torch.from_numpy(CLEAN[:, 0]), torch.from_numpy(LABELS)), batch_size=5
    ),
    "stacked npy": lambda path: saved(path / "x.npy", np.save, CLEAN),
    "no batch axis": lambda path: saved(path / "x.npy", np.save, CLEAN[:, 0]),
    "fortran order": lambda path: saved(path / "x.npy", np.save, np.asfortranarray(CLEAN)),
    "big-endian": lambda path: saved(path / "x.npy", np.save, CLEAN.astype(">f8")),
    "npz with labels": lambda path: saved(
        path / "x.npz", np.savez_compressed, images=np.asfortranarray(CLEAN), labels=LABELS
    ),
    "npz of samples": lambda path: saved(path / "x.npz", np.savez, *CLEAN),
    "pt of tuples": lambda path: saved(path / "x.pt", torch.save, [(torch.from_numpy(x),) for x in CLEAN]),
    "pt with labels": lambda path: saved(
        path / "x.pt", torch.save, (torch.from_numpy(CLEAN), torch.from_numpy(LABELS))
    ),
    "folder": folder,
    "folder with strays": lambda path: folder(path, strays=True),
}


@pytest.fixture(scope="module")
def clean():
    return compiled([(torch.from_numpy(sample),) for sample in CLEAN]).data


@pytest.mark.parametrize("name", SOURCES)
def test_every_form_gives_the_same_program(name, tmp_path, clean):
    program = compiled(SOURCES[name](tmp_path))
    assert program.data == clean
    assert len(program.report.warnings) == ("strays" in name)


def test_two_inputs_by_name_in_any_order(tmp_path):
    class Pair(nn.Module):
        def forward(self, a, b):
            return a * b

    a, b = np.random.default_rng(0).normal(size=(2, 8, 1, 4)) * [[[[1]]], [[[9]]]]
    np.savez(tmp_path / "x.npz", b=b, a=a)
    first, second = (
        armc.compile(Pair(), (a[0], b[0]), U55, calibration=each)
        for each in (tmp_path / "x.npz", zip(a, b, strict=True))
    )
    assert first.data == second.data


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (
            CLEAN[:, 0].transpose(0, 2, 3, 1),
            r"x.npy holds 12x6x5x3 float32, and the model takes input: 1x3x6x5 float32.\nIt looks channels-last",
        ),
        (np.zeros((12, 3, 6, 5), np.uint8), r"(?s)x.npy, sample 0, holds uint8.*--input-format input=uint8"),
        (np.zeros((7, 7)), "x.npy holds 7x7 float64, and the model takes input: 1x3x6x5"),
        (np.where(np.arange(12).reshape(-1, 1, 1, 1, 1) == 4, np.nan, CLEAN), "x.npy, sample 4, holds NaN"),
        (CLEAN * np.inf, "infinite"),
        (CLEAN[:0], "x.npy holds no samples"),
        (CLEAN.astype(str), "x.npy holds 12x1x3x6x5 <U"),
        (np.array([{}]), "pickled"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, array, message):
    with pytest.raises(armc.ArmcError, match=message):
        compiled(saved(tmp_path / "x.npy", np.save, array))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = saved(
        tmp_path / f"x{suffix}", {".npy": np.save, ".npz": np.savez, ".pt": torch.save}[suffix], torch.from_numpy(CLEAN)
    )
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(armc.ArmcError, match=f"cannot read .*x{suffix}"):
        compiled(path)


def test_pickled_code_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save([Touch()], tmp_path / "x.pt")
    (tmp_path / "y.pt").write_bytes(pickle.dumps(Touch(), protocol=2))
    for name in ("x.pt", "y.pt"):
        with pytest.raises(armc.ArmcError, match=r"pickled|damaged"):
            compiled(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_samples_are_streamed(tmp_path):
    np.savez(tmp_path / "x.npz", np.zeros((2000, 1, 1000), np.float32))
    tracemalloc.start()
    samples = Reader([Slot("x", (1, 1000), torch.float32)], Remarks()).read([(tmp_path / "x.npz", "")])
    count, (_, peak) = sum(1 for _ in samples), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    samples.close()
    assert count == 2000 and peak < 2000 * 4000 / 10
