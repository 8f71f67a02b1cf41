"""How `compile` turns files into one input. The record keeps it, so that `run` does the same."""

from dataclasses import dataclass


@dataclass
class FileReading:
    pixel_mean: list[float] | None = None  # a pixel in 0..1 is fed as (pixel - mean) / std
    pixel_std: list[float] | None = None
    full_scale: int | None = None  # of sound: 1, or 32768 for 16-bit values
    rate: int | None = None  # in Hz
    columns: list[str] | None = None  # of a CSV file, one for each channel
    hop: int | None = None  # rows from the start of one window to the next
    by_preprocess: bool = False  # the model file's own function read them, which the program does not hold
