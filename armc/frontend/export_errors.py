"""Says why torch.export failed in the user's terms: the line, and what to write in its place."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from armc.core.errors import ArmcError
from armc.core.sources import user_code


@contextlib.contextmanager
def explained(subject: str, folder: Path | None) -> Iterator[None]:
    try:
        with user_code(f"torch.export could not trace {subject}", folder):
            yield
    except ArmcError as error:
        if "DataDependent" not in type(error.__cause__).__name__:
            raise
        place = str(error).partition("torch.export could not")[0]
        raise ArmcError(
            f"{place}the model's control flow, or a shape, depends on a tensor's data; a .pte has one fixed path.\n"
            "Compute both sides and pick with torch.where, or make the choice in the firmware."
        ) from error.__cause__
