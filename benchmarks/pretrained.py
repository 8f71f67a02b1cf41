"""Trained classifiers from the Hugging Face hub. As a model file, it gives the one that BENCHMARK_MODEL names.

The samples are crops of the photos that come with scikit-image. Some photos calibrate and the others test.
"""

import os

import torch
from torch.nn import functional as F

PRETRAINED = {
    "MobileNetV3-Small, trained": "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0, trained": "efficientnet_b0.ra_in1k",
    "MobileNetV2, trained": "mobilenetv2_100.ra_in1k",
}
CALIBRATION_PHOTOS = ("astronaut", "coffee", "brick", "hubble_deep_field", "coins", "grass", "retina", "clock")
TEST_PHOTOS = ("chelsea", "rocket", "camera", "gravel")


def crops(names, each, settings):
    """Squares of 40% to 100% of each photo's shorter side, as the model takes them."""
    from skimage import data

    mean, std = torch.tensor([settings["mean"], settings["std"]])[..., None, None]
    random, samples = torch.Generator().manual_seed(0), []
    for name in names:
        pixels = torch.tensor(getattr(data, name)()) / 255
        photo = pixels.expand(3, -1, -1) if pixels.dim() == 2 else pixels.permute(2, 0, 1)
        height, width = photo.shape[1:]
        for share, down, across in torch.rand(each, 3, generator=random).tolist():
            side = int(min(height, width) * (0.4 + 0.6 * share))
            top, left = int((height - side) * down), int((width - side) * across)
            crop = photo[None, :, top : top + side, left : left + side]
            resized = F.interpolate(crop, settings["input_size"][1:], mode="bilinear", antialias=True)
            samples.append(((resized - mean) / std,))
    return samples


if os.environ.get("BENCHMARK_MODEL") in PRETRAINED:
    import timm

    ModelUnderTest = timm.create_model(PRETRAINED[os.environ["BENCHMARK_MODEL"]], pretrained=True).eval()
    CalibrationInputs = crops(CALIBRATION_PHOTOS, 4, ModelUnderTest.pretrained_cfg)
    TestInputs = crops(TEST_PHOTOS, 4, ModelUnderTest.pretrained_cfg)
    ModelInputs = CalibrationInputs[0]
