import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "armc"
# A package may import only from those before it.
LAYERS = [
    "core",
    "native",
    "targets tosa pte",
    "options",
    "report",
    "firmware data runtime",
    "ir",
    "ops",
    "frontend rewrites quantization backends",
    "search",
    "pipeline",
    "api",
    "cli __init__",
    "__main__",
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    module = ast.parse(path.read_text())
    module.body = [each for each in module.body if not ast.unparse(each).startswith("if TYPE_CHECKING")]
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_one_way(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in imports(path):
        package, part = name.split(".")[0], (name + ".").split(".")[1]
        assert not name.startswith("executorch.backends.arm")
        assert package != "armc" or RANKS[part] <= RANKS[own], name
        assert package != "torch" or RANKS[own] >= RANKS["data"], name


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
