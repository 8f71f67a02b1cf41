"""What `armc ops` and `docs/operators.md` list, from the registry."""

from collections import defaultdict
from collections.abc import Iterator

from armc.backends.cortex_m import SUBSTITUTIONS
from armc.ops.registry import CONVERSIONS
from armc.targets import Target, find_target

_PAGE_TARGETS = {"U55, U65": "ethos-u55-128", "U85, TOSA INT": "ethos-u85-256", "TOSA FP, VGF": "TOSA-1.0+FP"}


def _limits(name: str, target: Target) -> str:
    limits = CONVERSIONS[name].limits
    return limits if isinstance(limits, str) else limits(target)


def _public_names() -> Iterator[str]:
    """Less the spellings that PyTorch uses inside."""
    for name in CONVERSIONS:
        is_twin = name.removesuffix("_copy") in CONVERSIONS.keys() - {name, "index"}
        if not name.startswith(("_", "native_", "unsafe_", "resolve_", "lift_")) and not is_twin:
            yield name


def operator_rows(target: Target) -> list[tuple[str, str, str]]:
    """Family, operators and their limits. For a Cortex-M: the kernel and what it serves."""
    if target.core:
        return [(kernel, serves, "") for _, kernel, serves in dict.fromkeys(SUBSTITUTIONS.values())]
    groups = defaultdict[tuple[str, str], list[str]](list)
    for name in sorted(_public_names()):
        groups[CONVERSIONS[name].family, _limits(name, target)].append(name)
    return [(family, ", ".join(names), limits) for (family, limits), names in sorted(groups.items())]


def _limits_on_any_target(name: str) -> str:
    limits = {title: _limits(name, find_target(target)) for title, target in _PAGE_TARGETS.items()}
    if len(set(limits.values())) == 1:
        return next(iter(limits.values()))
    return "; ".join(f"{title}: {text}" for title, text in limits.items() if text)


def markdown_tables() -> str:
    """The operators that have limits, and the Cortex-M kernels."""
    groups = defaultdict[str, list[str]](list)
    for name in sorted(_public_names(), key=lambda name: (CONVERSIONS[name].family, name)):
        limits = _limits_on_any_target(name)
        if limits:
            groups[limits].append(f"`{name}`")
    lines = ["| operators | limits |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {limits} |" for limits, names in groups.items()]
    lines += ["", "| Cortex-M kernel | serves |", "|---|---|"]
    lines += [f"| {kernel} | {serves} |" for kernel, serves, _ in operator_rows(find_target("cortex-m55"))]
    return "\n".join(lines) + "\n"
