"""`self.buffer = x` in a forward, as a model that keeps its last frame writes it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from armc.core.torch_private import pytree


@contextlib.contextmanager
def assignments_by_value(module: nn.Module) -> Iterator[None]:
    """torch.export makes an assignment a copy at the graph's end, so nothing may still view a buffer then."""
    assigned: list[str] = []

    def copy(owner: nn.Module, name: str, value: Tensor | None) -> Any:
        if value is None or value is getattr(owner, name, value):
            return None
        assigned.append(name)
        return value.clone()

    def copy_results(_: nn.Module, __: Any, results: Any) -> Any:
        return pytree.tree_map_only(Tensor, torch.clone, results) if assigned else None

    with nn.modules.module.register_module_buffer_registration_hook(copy), module.register_forward_hook(copy_results):
        yield
