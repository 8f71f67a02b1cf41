import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "armc"
_TABLE = (PACKAGE.parent / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
ROWS = [row.split("|")[1:] for row in _TABLE.splitlines() if row.startswith("| `")]
LAYERS = [re.findall(r"`(\w+)`", row[0]) for row in ROWS]
WITH_TORCH = {name for names, row in zip(LAYERS, ROWS, strict=True) if row[1].strip() == "yes" for name in names}
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}
PRIVATE = "armc.core.torch_private"


def imports(module):
    """Those inside functions and those for types too. Of `from a import b`, that is `a.b` if it is a module."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES or not name.startswith("armc") else node.module for name in names)


def package_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_to_earlier_layers(module):
    own = package_of(module)
    for name in imports(module):
        assert not name.startswith("executorch.backends.arm")
        if name.startswith("armc"):
            assert package_of(name) == own or RANKS[package_of(name)] < RANKS[own], name
        if name.split(".")[0] == "torch" or name == PRIVATE:
            assert module == PRIVATE or own in WITH_TORCH, name


def test_no_module_imports_itself_through_others():
    graph = {module: {name for name in imports(module) if name in MODULES} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_torchs_private_names_are_used_in_one_module():
    def private_names(module):
        dotted = (ast.unparse(node) for node in ast.walk(MODULES[module]) if isinstance(node, ast.Attribute))
        pattern = r"(torch|Tensor|nn|fx)(\.\w+)*\._[A-Za-z].*|.*\._(schema|op_dk)"
        return [name for name in (*imports(module), *dotted) if re.fullmatch(pattern, name)]

    found = {module: names for module in MODULES if (names := private_names(module))}
    assert found.pop(PRIVATE) and not found


def test_no_module_lies_loose_but_the_entry_points_and_the_options():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "api", "cli", "options"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["targets"],
        ["report", "tests/data/record-v1.pte", "--html", "-"],
        ["compile", "examples/small_cnn.py", "-t", "ethos-u55-128"],
    ],
)
def test_these_commands_import_no_torch(arguments):
    code = f"import sys, armc.cli; sys.exit(armc.cli.status_of({arguments}) + 10 * ('torch' in sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True)
    assert done.returncode == (2 if "compile" in arguments else 0)
