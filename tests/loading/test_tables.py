"""CSV and TSV files, and arrays with time first."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.core.formats import Format
from armc.core.remarks import Remarks
from armc.data.reader import Reader
from armc.data.slots import Slot
from armc.report.page import html_page
from tests.support import TOSA_FP, Function

VALUES = np.random.default_rng(0).normal(size=(20, 3)).round(2)
WINDOWS = torch.tensor(VALUES[:16]).float().reshape(2, 1, 8, 3).mT
PLAIN = "time,ax,ay,az\n" + "".join(f"{20 * at},{x},{y},{z}\n" for at, (x, y, z) in enumerate(VALUES))
HEADER, BODY = PLAIN.split("\n", 1)


def read(source, shape=(1, 3, 8), spec=None, labels=None, **slot):
    reader = Reader([Slot("x", shape, torch.float32, Format.parse(spec) if spec else Format(), **slot)], Remarks())
    return reader.read([(source, "samples")], (labels, "labels"))


def saved(folder, text, name="log.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def stacked(samples):
    return torch.stack([x for (x,) in samples])


SAVED_AS = {
    "plain": PLAIN,
    "Excel in UTF-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel in German": ("sep=;\n" + PLAIN.replace(",", ";").replace(".", ",").replace("ax", "ä (m/s²)")).encode(
        "cp1252"
    ),
    "Excel's Unicode text": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "Excel's empty rows and columns": PLAIN.replace("\n", ",,\n") + ",,,,,\n",
    "an old Mac": PLAIN.replace("\n", "\r"),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', PLAIN),
    "spaces and blank lines": PLAIN.replace(",", " , ").replace("\n", " \n\n"),
    "no header": BODY,
    "a remark and no header": "# logger 2\n" + BODY,
    "remarks and units": f"Logger,2\n# range: 2 g, 50 Hz\n{HEADER}\nms,g,g,g\n{BODY}",
    "a restart and a cut": PLAIN.replace("\n200,", f"\n{HEADER}\n# restart\n200,") + "400,0.5",
    "dates": re.sub(r"(?m)^\d+,", "2024-05-01 12:00:00.020,", PLAIN),
    "a clock of another name": PLAIN.replace("time", "tick"),
    "NumPy": "# " + PLAIN.replace(",", " "),
    "pandas": PLAIN.replace(HEADER, ",0,1,2"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_is_the_same_however_it_is_saved(tmp_path, form):
    assert torch.equal(stacked(read(saved(tmp_path, SAVED_AS[form]))), WINDOWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace(f"40,{VALUES[2, 0]},", "40,,"), "log.csv, line 4: the column ax is empty"),
        (PLAIN.replace(f"40,{VALUES[2, 0]},", "40,NaN,"), "line 4: the column ax holds 'NaN', which is no number"),
        (PLAIN.replace(".", ","), "Are commas both decimal marks and separators"),
        (PLAIN.replace("\n20,", "\n20,1,"), "line 3: it has 5 cells, where most lines have 4"),
        (PLAIN.replace(f"40,{VALUES[2, 0]},", '40,"1,024",'), "1,024, where the comma may mark decimals or thousands"),
        (PLAIN.replace("\n", ",7\n").replace("az,7", "az,volts"), "--input-format x=columns=ax:ay:az"),
        (PLAIN[:80], "rows, and x: 1x3x8 float32 takes 8"),
        (HEADER, "x: 1x3x8 float32"),
        ("", "holds no rows"),
        (b"PK\x03\x04\0\0\0\x81\x8d", "it is not text"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(armc.ArmcError, match=re.escape(message)):
        read(saved(tmp_path, text))


def test_columns_go_by_name_and_windows_by_hop(tmp_path):
    path = saved(tmp_path, PLAIN.replace("az", "AZ [g]"))
    assert torch.equal(stacked(read(path, spec="columns=az:3:ax")), WINDOWS.flip(2))
    assert torch.equal(stacked(read(path, spec="hop=4"))[::2], WINDOWS)
    assert torch.equal(stacked(read(path, (1, 8, 3))), WINDOWS.mT)
    assert torch.equal(stacked(read(path, (1, 24), "columns=ax:ay:az")), WINDOWS.mT.flatten(2))
    assert stacked(read(path, (1, 3))).flatten(1).tolist() == VALUES.astype(np.float32).tolist()
    with pytest.raises(armc.ArmcError, match=r"has no column ayy\. Did you mean ay"):
        read(path, spec="columns=ax:ayy:az")
    with pytest.raises(armc.ArmcError, match="either axis"):
        read(path, (1, 3, 3))


def test_later_files_may_have_their_columns_in_another_order(tmp_path):
    saved(tmp_path, PLAIN, "a.csv")
    saved(tmp_path, "".join("\t".join(line.split(",")[::-1]) + "\n" for line in PLAIN.splitlines()), "b.tsv")
    samples = read(tmp_path)
    assert torch.equal(stacked(samples), torch.cat([WINDOWS, WINDOWS])) and samples.starts == {0, 2}


def test_arrays_may_have_time_first():
    for array in (VALUES[:16].reshape(2, 8, 3), VALUES):
        assert torch.equal(stacked(read(array)), WINDOWS)
    assert list(map(int, read({"x": VALUES, "y": np.arange(20) // 7}).labels)) == [0, 1]


def test_a_streamed_input_takes_whole_recordings(tmp_path):
    whole = torch.tensor(VALUES).float().T[None]
    for source in (saved(tmp_path, PLAIN), VALUES, whole):
        assert torch.equal(stacked(read(source, time_axis=2)), whole[None])
    lines = [f"{line},{'sit' if at < 9 else 'run'}" for at, line in enumerate(BODY.splitlines())]
    samples = read(saved(tmp_path, "\n".join([f"{HEADER},label", *lines])), time_axis=2)
    assert [x.shape[2] for (x,) in samples] == [9, 11] and samples.labels == [["sit"], ["run"]]


def test_labels_come_from_a_text_file(tmp_path):
    for text in ("1\n0\n", "label\n1\n0\n", "id,class\n7,1\n8,0\n"):
        assert list(map(int, read(WINDOWS, labels=saved(tmp_path, text)).labels)) == [1, 0]
    with pytest.raises(armc.ArmcError, match="pairs labels with files"):
        read(WINDOWS, labels=saved(tmp_path, "file,label\nb.png,1\na.png,0\n"))


@pytest.mark.parametrize(
    ("spec", "names"), [("hop=4", ["<run>", "Sit", "walk"]), ("label=what:walk:<run>:sit", ["walk", "<run>", "Sit"])]
)
def test_words_are_classes_by_name(tmp_path, spec, names):
    rows = [(*np.eye(3)[at // 16], names[at // 16]) for at in range(48)]
    rows[:4] = [(0, 1, 0, names[0])] * 4
    header = "a,b,c,what" if "what" in spec else "a,b,c,Activity"
    path = saved(tmp_path, "\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    model = Function(lambda pool, x: pool(x)[..., 0], nn.AdaptiveAvgPool1d(1))
    program = armc.compile(model, torch.randn(1, 3, 4), TOSA_FP, calibration=path, input_format={"input": spec})
    method = program.report.main
    first, *others = method.accuracy.task.classes
    assert method.outputs[0].classes == names and all(each.program == each.samples == 4 for each in others)
    assert (first.name, first.program, first.taken_for) == (names[0], 3, {names[1]: 1})
    page = html_page(program.report, "m")
    assert "Confusion matrix" in page and "&lt;run&gt;" in page and "<run>" not in page and "log.csv" in page
    program.save(tmp_path / "m.pte")
    kept = armc.read_report(tmp_path / "m.pte").main
    assert kept.accuracy.task == method.accuracy.task and "log.csv" not in str(kept)
