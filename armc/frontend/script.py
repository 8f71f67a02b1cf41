"""Runs a model file as Python would, alone or as a module of its package."""

import ast
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from armc.core.sources import user_code


def run_script(path: Path) -> ModuleType:
    file, arguments = path.resolve(), sys.argv
    try:
        with user_code("the model file raised", file.parent):
            tree = ast.parse(file.read_bytes(), str(file))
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


def _module_name(file: Path, tree: ast.Module) -> str:
    """Also puts the folder that holds its package, if it is in one, on the path."""
    level = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    depth = next(at for at, folder in enumerate([*file.parents, None]) if not folder or not _is_package(folder))
    root = file.parents[min(max(level, depth), len(file.parents) - 1)]
    if level:
        sys.path.insert(0, str(root))
        return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if str(root) not in sys.path:
        sys.path.append(str(root))
    return file.stem if file.stem not in sys.modules and "." not in file.stem else "_model"


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()
