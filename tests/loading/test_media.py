"""Pictures, sound and Preprocess."""

import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import armc
from armc.core.formats import Format
from armc.core.remarks import Remarks
from armc.data import screening
from armc.data.reader import Reader
from armc.data.slots import Slot

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
CHW = torch.tensor(PIXELS).permute(2, 0, 1)[None].float()
IMAGENET = (CHW / 255 - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
    :, None, None
]


def read(source, shape=(1, 3, 6, 4), example=CHW, spec=None, preprocess=None, dtype=torch.float32):
    slot = Slot("x", shape, dtype, Format.parse(spec) if spec else Format(), example=example)
    reader = Reader([slot], Remarks(), preprocess=preprocess)
    samples = reader.read([(source, "samples")])
    reader.say_what_was_done()
    return samples, reader.remarks


def turned(path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.png", turned),
        ("a.BMP", lambda path: Image.fromarray(PIXELS).save(path)),
        ("a.png", lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path)),
        ("a.png", lambda path: Image.fromarray(PIXELS).quantize(256).save(path)),
    ],
)
def test_a_picture_is_the_same_however_it_is_saved(tmp_path, name, save):
    save(tmp_path / name)
    samples, remarks = read(tmp_path)
    assert torch.equal(samples[0][0], CHW) and not remarks.warnings
    assert remarks.notes == ["read 1 picture: upright, RGB, resized to 6x4, scaled to 0..255 like the example input"]


def test_pictures_are_converted_and_resized_to_any_layout(tmp_path):
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    for shape in ((1, 3, 6, 4), (1, 1, 5, 5), (1, 6, 8, 3), (3, 6, 6), (1, 7, 7)):
        assert torch.equal(read(tmp_path, shape, 255 * torch.rand(shape))[0][0][0], torch.full(shape, 100.0))
    with pytest.raises(armc.ArmcError, match=r"(?s)deep.png is a picture.*Preprocess"):
        read(tmp_path, (1, 64))


@pytest.mark.parametrize(
    ("example", "spec", "expected"),
    [
        (torch.rand(1, 3, 6, 4), None, CHW / 255),
        (CHW.flip(2) / 127.5 - 1, None, CHW / 127.5 - 1),
        (IMAGENET.flip(3), None, IMAGENET),
        (CHW.flip(2), "uint8", CHW),
        (torch.randn(1, 3, 6, 4), "uint8,mean=0.5,std=0.25", (CHW / 255 - 0.5) / 0.25),
    ],
)
def test_the_range_of_pixels_comes_from_the_format_or_the_example(tmp_path, example, spec, expected):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for source in (tmp_path, CHW.byte()):
        torch.testing.assert_close(read(source, example=example, spec=spec)[0][0][0], expected)


def test_a_range_that_is_unknown_or_plainly_wrong(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert "took 0..1" in read(tmp_path, example=None)[1].warnings[0]
    with pytest.raises(armc.ArmcError, match="--input-format x=uint8,mean"):
        read(tmp_path, example=torch.randn(1, 3, 6, 4))
    for source, example, spec, remedy in (
        (CHW / 255, CHW, None, "Multiply them by 255"),
        (tmp_path, CHW, "mean=0.5,std=0.5", "Drop mean and std"),
        (CHW, CHW / 255, None, r"Scale them to 0\.\.1"),
    ):
        with pytest.raises(armc.ArmcError, match=remedy):
            list(screening.check_pixel_range(read(source, example=example, spec=spec)[0], "test"))
    assert len(list(screening.check_pixel_range(read(CHW, example=torch.rand(1, 3, 6, 4))[0], "test"))) == 1


def test_subfolders_are_classes_in_a_zip_too_and_pictures_fill_batches(tmp_path):
    for name in ("dog/1", "dog/2", "cat/1", "owl/more/1", ".cache/1"):
        (path := tmp_path / "set" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(path)
    (tmp_path / "set/elk").mkdir()
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "set")
    for source in (tmp_path / "set", archive):
        assert list(map(int, read(source)[0].labels)) == [0, 1, 1, 3]
    batches, _ = read(archive, (3, 3, 6, 4))
    assert [each.tolist() for each in batches.labels] == [[0, 1, 1], [3]]


def test_what_is_passed_over_is_a_warning_unless_it_is_paperwork(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for name in ("README.md", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).write_text("text")
    assert not read(tmp_path)[1].warnings
    (tmp_path / "b.heic").write_text("photo")
    (tmp_path / "linked").symlink_to(tmp_path)
    linked, unread = read(tmp_path)[1].warnings
    assert "passed over linked" in linked and "passed over b.heic" in unread
    (tmp_path / "c.jpg").write_text("no picture")
    with pytest.raises(armc.ArmcError, match=r"c.jpg: it is damaged"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.tif", PIXELS / np.float32(255)),
        ("a.tif", PIXELS.astype(np.int32)),
        ("a.pgm", PIXELS.astype(np.uint16) * 257),
    ],
)
def test_pictures_of_other_depths(tmp_path, name, values):
    Image.fromarray(values[..., 0]).save(tmp_path / name)
    assert torch.equal(read(tmp_path, (1, 1, 6, 4), CHW[:, :1])[0][0][0], CHW[:, :1])


def test_depths_that_leave_white_unknown_are_refused(tmp_path):
    Image.fromarray(PIXELS[..., 0] * np.float32(257)).save(tmp_path / "a.tif")
    with pytest.raises(armc.ArmcError, match="nothing says which value is white"):
        read(tmp_path / "a.tif")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 16).save(tmp_path / "dark.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "bright.png")
    with pytest.raises(armc.ArmcError, match="If they hold 10 or 12 bits"):
        read(tmp_path / "dark.png")
    assert len(read([tmp_path / "dark.png", tmp_path / "bright.png"])[0]) == 2


def test_transparent_parts_lie_on_white(tmp_path):
    is_seen = PIXELS[..., :1] > 128
    Image.fromarray(np.dstack([PIXELS, 255 * is_seen]).astype(np.uint8)).save(tmp_path / "a.png")
    assert read(tmp_path)[0][0][0][0].permute(1, 2, 0).tolist() == np.where(is_seen, PIXELS, 255).tolist()


def test_stray_files_leave_the_labels(tmp_path):
    for name in ("set/cat/1", "set/dog/1", "set/dog/2", "set/cover"):
        (path := tmp_path / "all" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(path)
    (tmp_path / "all/Thumbs.db").write_text("text")
    for source in (tmp_path / "all/set", shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")):
        samples, remarks = read(source)
        assert list(map(int, samples.labels)) == [0, 1, 1] and samples.classes == ["cat", "dog"]
        assert samples.files[0].endswith("cat/1.png") and "cover.png" in remarks.warnings[0]


@pytest.mark.parametrize("gains", [[1, 0], [1, -1], [32768]])
def test_sound_keeps_its_level_however_it_is_saved(tmp_path, gains):
    soundfile.write(tmp_path / "a.wav", tone(8000)[:, None] * gains, 8000, "FLOAT")
    np.testing.assert_allclose(read(tmp_path, (1, 200), None)[0][0][0][0], tone(8000)[:200], atol=1e-6)


def tone(rate, seconds=0.11):
    return 0.5 * np.sin(2 * np.pi * 300 * np.arange(round(rate * seconds)) / rate)


def test_sound_is_mixed_cut_and_resampled(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * tone(8000), 0.5 * tone(8000)], 1), 8000, "PCM_24")
    soundfile.write(tmp_path / "b.flac", tone(44100), 44100)
    with pytest.raises(armc.ArmcError, match=r"(?s)a.wav at 8000 Hz and .*b.flac at 44100 Hz.*x=rate="):
        read(tmp_path, (1, 200), None)
    samples, remarks = read(tmp_path, (1, 200), None, "rate=8000")
    assert samples.sequences == [range(4), range(4, 8)] and "2 sound files: mono at 8000 Hz" in remarks.notes[0]
    for at in (1, 5):
        np.testing.assert_allclose(samples[at][0][0], tone(8000)[200:400], atol=2e-3)
    (whole,), _ = read(tmp_path / "a.wav", (1, 1, 1000), None, dtype=torch.int16)
    assert whole[0].max() == 16384 and not whole[0][..., 880:].any()


def test_preprocess_reads_any_kind_of_file(tmp_path):
    for name, text in (("a.csv", "1,2\n3,4"), ("b.csv", "5,6"), ("README", "rows")):
        (tmp_path / name).write_text(text)
    samples, _ = read(tmp_path, (1, 2), None, preprocess=lambda path: np.loadtxt(path, delimiter=","))
    assert [x.tolist() for (x,) in samples] == [[[1, 2]], [[3, 4]], [[5, 6]]] and samples.starts == {0, 2}
    with pytest.raises(armc.ArmcError, match=r"test_media.py:\d+: Preprocess raised on .*a.csv: ZeroDivisionError"):
        read(tmp_path, (1, 2), None, preprocess=lambda path: 1 / 0)


def test_a_selection_keeps_labels_and_sequences():
    reader = Reader([Slot("x", (1,), torch.float32)], Remarks())
    samples = reader.read([(torch.arange(3.0), "a"), (torch.arange(3.0, 6), "b")], (range(10, 16), "labels"))
    part = samples.select([1, 2, 4, 5])
    assert [int(x) for (x,) in part] == [1, 2, 4, 5] and part.labels == [11, 12, 14, 15] and part.starts == {0, 2}
