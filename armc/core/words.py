"""Wording that messages of every layer share."""


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\u00a0" else repr(each)[1:-1] for each in text)
