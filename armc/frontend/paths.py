"""A method other than `forward` is traced inside a wrapper, whose name the user should never see."""

WRAPPER_PREFIX = "armc_model."


def own_path(path: str | None) -> str:
    """The path of a module or a buffer in the user's own model."""
    return f"{path or ''}.".removeprefix(WRAPPER_PREFIX).removesuffix(".")
