"""Work in torch on several cores. Each item gets one thread, so no sum depends on how many cores there are."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from armc import native

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    def in_a_thread(item: T) -> R:
        torch.set_num_threads(1)  # a new thread has torch's defaults
        with torch.no_grad():
            return function(item)

    return native.in_parallel(in_a_thread, items) if len(items) > 1 else list(map(function, items))
