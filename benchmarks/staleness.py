"""Tells whether a result was measured with today's code. Comments, docstrings and layout do not count."""

import ast
import functools
import hashlib
from typing import Any

from benchmarks.experiments import Experiment
from benchmarks.patching import ROOT


def _structure(node: Any) -> Any:
    """A syntax tree as plain lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_structure(child) for child in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
        del node.body[0]
    fields = [(name, value) for name, value in ast.iter_fields(node) if value is not None and value != []]
    return [type(node).__name__, [[name, _structure(value)] for name, value in fields]]


@functools.cache
def code_digest(source: str) -> str:
    """A short name for what this Python code does."""
    return hashlib.sha256(repr(_structure(ast.parse(source))).encode()).hexdigest()[:12]


def script_digest(script: str) -> str:
    """Of a script in algos/, or of a peer's module."""
    path = script.replace(".", "/") if "." in script else f"algos/{script}"
    return code_digest((ROOT / f"{path}.py").read_text("utf-8"))


def identity(experiment: Experiment) -> dict[str, Any]:
    """What a result of this experiment would carry if it were measured now."""
    script = experiment.command.split()[0]
    return {
        "script": script_digest(script),
        "command": experiment.command,
        "diff": experiment.diff,
        "episodes": experiment.episodes,
    }


def is_stale(experiment: Experiment, result: dict[str, Any]) -> bool:
    """Whether its script or its command has changed since. A result with no identity is older than any script."""
    return result.get("identity") != identity(experiment)
