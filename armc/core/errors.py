"""What can go wrong, sorted by whose fault it is."""

import difflib
from collections.abc import Iterable


class ArmcError(Exception):
    """The model or file could not be compiled or read. The message is written for the user."""


class UsageError(ArmcError):
    """The options are wrong, whatever the model."""


class Refusal(Exception):
    """A back end cannot run an operator. The report prints the reason, and the operator goes to the CPU."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class Untraceable(Exception):
    """An operator has no primitive, no kernel and no decomposition."""


class InternalError(ArmcError):
    """A stage broke its own invariant."""

    def __init__(self, stage: str, fault: object) -> None:
        super().__init__(f"internal error in the {stage} stage: {fault}\nThis is a fault in armc; -v shows where.")


class AtTheEdge(Refusal):
    """Of a conversion between the firmware's form of a tensor and the program's. It is none of the model's work."""


def at_most(what: str, found: int, limit: int, advice: str = "") -> None:
    if found > limit:
        raise Refusal(f"{what} is {found:,}, over the limit of {limit:,}", advice)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or nothing if none is near."""
    by_lower_case = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
