"""Stands in for your own data and training: python examples/train.py camera|microphone|sensor

It makes up samples and trains that example's network on them for a few seconds. In build/NAME, it leaves the weights,
and other samples in the files that a camera, a recorder or a logger would write.
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image, ImageDraw

random = np.random.default_rng(0)


def picture(shape):
    image = Image.fromarray(random.integers(0, 90, (32, 32, 3), dtype=np.uint8))
    draw, colour = ImageDraw.Draw(image), tuple(random.integers(150, 256, 3))
    left, top = random.integers(1, 11, 2)
    size = random.integers(14, 21)
    right, bottom = left + size, top + size
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), colour)
    else:
        draw.line((left, top, right, bottom), colour, 3)
        draw.line((left, bottom, right, top), colour, 3)
    return np.asarray(image).transpose(2, 0, 1) / 255


def whistle(kind):
    hertz = random.uniform(1200, 1800) * np.geomspace(1, {"falling": 0.4, "rising": 2.5, "steady": 1}[kind], 8000)
    return random.uniform(0.1, 0.5) * np.sin(2 * np.pi * hertz.cumsum() / 16000) + random.normal(0, 0.01, 8000)


def motion(activity):
    steps_a_second, strength = {"rest": (1, 0), "run": (3, 1.2), "walk": (1.8, 0.4)}[activity]
    phase = 2 * np.pi * steps_a_second * np.arange(32) / 50 + random.uniform(0, 2 * np.pi, (3, 1))
    gravity = np.array([[0], [0], [1]])
    return gravity + strength * np.sin(phase) + random.normal(0, 0.05, (3, 32))


def save_pictures(folder, name, samples):
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        Image.fromarray(np.uint8(np.round(255 * sample.transpose(1, 2, 0)))).save(folder / name / f"{number}.png")


def save_clips(folder, name, samples):
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        soundfile.write(folder / name / f"{number}.wav", sample, 16000, "PCM_16")


def save_log(folder, name, samples):
    folder.mkdir(parents=True, exist_ok=True)
    readings = np.concatenate(samples, axis=1).T
    rows = [f"{row / 50:.2f},{x:.3f},{y:.3f},{z:.3f},{name}\n" for row, (x, y, z) in enumerate(readings)]
    (folder / f"{name}.csv").write_text("time,ax,ay,az,activity\n" + "".join(rows))


def train(network, make_sample, classes):
    labels = torch.arange(600) % len(classes)
    inputs = torch.tensor(np.array([make_sample(classes[label]) for label in labels]), dtype=torch.float32)
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for batch in torch.randint(len(inputs), (200, 32)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs[batch]), labels[batch]).backward()
        optimiser.step()


EXAMPLES = {"camera": (picture, save_pictures), "microphone": (whistle, save_clips), "sensor": (motion, save_log)}


def main(example):
    make_sample, save = EXAMPLES[example]
    torch.manual_seed(0)
    model_file, folder = importlib.import_module(example), Path("build", example)
    train(model_file.ModelUnderTest, make_sample, model_file.CLASSES)
    for part in ("calibration", "tests"):
        for name in model_file.CLASSES:
            save(folder / part, name, [make_sample(name) for _ in range(8)])
    torch.save(model_file.ModelUnderTest.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in EXAMPLES:
        sys.exit(__doc__)
    main(sys.argv[1])
