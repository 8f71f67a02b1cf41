"""`self.buffer = x`, in any method and any submodule, as a write to that buffer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from armc.core.errors import ArmcError
from armc.core.torch_private import own_buffers, pytree
from armc.data.slots import describe
from armc.frontend.paths import own_path


@contextlib.contextmanager
def assignments_as_writes(root: nn.Module) -> Iterator[list[str]]:
    """torch.export sees assignments on the root module alone. This ends each traced call with a `copy_()` for each.

    Gives the paths of the buffers that were assigned.
    """
    originals: list[tuple[str, nn.Module, str, Tensor]] = []
    assigned: list[str] = []

    def remember_buffers(*_: Any) -> None:
        originals.clear()
        for path, owner in root.named_modules():
            for name, buffer in own_buffers(owner).items():
                if buffer is not None:
                    originals.append((own_path(f"{path}.{name}".lstrip(".")), owner, name, buffer))

    def by_value(owner: nn.Module, name: str, value: Tensor | None) -> Any:
        """The value may view a buffer that is overwritten before the call ends."""
        if value is None or value is getattr(owner, name, value):
            return None
        return value.clone()

    def write_back(_: nn.Module, __: Any, results: Any) -> Any:
        changed = [each for each in originals if own_buffers(each[1]).get(each[2]) is not each[3]]
        if not changed:
            return None
        results = pytree.tree_map_only(Tensor, torch.clone, results)
        for path, owner, name, buffer in changed:
            buffer.copy_(_checked(path, buffer, own_buffers(owner).get(name)))
            own_buffers(owner)[name] = buffer
            assigned.append(path)
        return results

    with (
        nn.modules.module.register_module_buffer_registration_hook(by_value),
        root.register_forward_pre_hook(remember_buffers, prepend=True),
        root.register_forward_hook(write_back),
    ):
        yield assigned


def _checked(path: str, buffer: Tensor, value: Tensor | None) -> Tensor:
    if value is not None and (value.shape, value.dtype) == (buffer.shape, buffer.dtype):
        return value
    found = "None" if value is None else describe(value.shape, value.dtype)
    raise ArmcError(
        f"the buffer {path} is {describe(buffer.shape, buffer.dtype)}, and the model assigns {found} to it.\n"
        "State keeps one shape and type: register the buffer as it is after the first call."
    )
