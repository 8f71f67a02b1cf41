"""Runs a model file as Python would, alone or as a module of its package."""

import ast
import importlib.util
import stat
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from armc.core.sources import user_code

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def run_script(path: Path) -> ModuleType:
    file, arguments = path.resolve(), sys.argv
    try:
        with user_code("the model file raised", file.parent):
            tree = ast.parse(file.read_bytes(), str(file))
            sys.path += [str(folder) for folder in _source_folders(file) if str(folder) not in sys.path]
            spec: Any = importlib.util.spec_from_file_location(_module_name(file, tree), file)
            torch.manual_seed(0)  # so that a file that makes up its weights or samples compiles the same every time
            sys.argv = [str(path)]
            if spec.parent:
                importlib.import_module(spec.parent)
            sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
            torch.manual_seed(0)
            exec(compile(tree, spec.origin, "exec"), vars(script))
    finally:
        sys.argv = arguments
    return script


def _source_folders(file: Path) -> list[Path]:
    """In a src/ layout: that folder, and the project's own for `import src.models`."""
    for height, folder in enumerate(file.parents):
        if folder.stat().st_mode & stat.S_IWOTH and folder.stat().st_mode & stat.S_ISVTX:
            break  # anyone may put code in a folder such as /tmp
        source = folder / "src"
        is_project = any((folder / name).exists() for name in _PROJECT_FILES)
        if source.is_dir() and (is_project or height < 2 or source in file.parents):
            return [source, folder]
        if is_project:
            break
    return []


def _module_name(file: Path, tree: ast.Module) -> str:
    """Also puts the folder that holds its package, if it is in one, on the path."""
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    level = max((node.level for node in imports if isinstance(node, ast.ImportFrom)), default=0)
    depth = 0
    while depth < len(file.parents) and (file.parents[depth] / "__init__.py").is_file():
        depth += 1
    root = file.parents[min(max(level, depth), len(file.parents) - 1)]
    parts = file.relative_to(root).with_suffix("").parts
    # A file such as kws/kws.py would otherwise hide the package that it imports from.
    hides_package = depth > 0 and (file.parent / f"{parts[0]}.py").exists() and _imports_part_of(imports, parts[0])
    if level or hides_package:
        sys.path.insert(0, str(root))
        return ".".join(parts).removesuffix(".__init__")
    if str(root) not in sys.path:
        sys.path.append(str(root))
    return file.stem if file.stem not in sys.modules and "." not in file.stem else "_model"


def _imports_part_of(imports: list[ast.Import | ast.ImportFrom], package: str) -> bool:
    names = [node.module or "" for node in imports if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in imports if isinstance(node, ast.Import) for alias in node.names]
    return any(name.startswith(f"{package}.") for name in names)
