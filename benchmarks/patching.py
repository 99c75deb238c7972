"""Changed copies of a script, for the scoreboard and the recipes in the docs."""

import importlib
import re
import shutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from plainrl import common

ROOT = Path(__file__).resolve().parents[1]


def apply(diff: str, text: str) -> str:
    """Apply a diff whose hunks begin with @@. Line numbers are ignored, so each hunk must match exactly once."""
    for hunk in re.split("^@@", diff, flags=re.MULTILINE)[1:]:
        lines = hunk.splitlines()[1:]
        old, new = ("".join(f"\n{line[1:]}" for line in lines if line[:1] != sign) + "\n" for sign in "+-")
        if text.count(old) != 1:
            raise ValueError(f"found {text.count(old)} times, not once:{old}")
        text = text.replace(old, new)
    return text


def patched_module(script: str, diff: str) -> Any:
    """The changed script, in this process."""
    module, path = types.ModuleType(f"algos.{script}"), ROOT / "algos" / f"{script}.py"
    module.__file__ = importlib.import_module(module.__name__).__file__  # dataclasses look the name up
    exec(compile(apply(diff, path.read_text("utf-8")), f"changed {path.name}", "exec"), vars(module))
    return module


def patched_copy(script: str, diff: str, folder: Path) -> Path:
    """Put the changed script and common.py in the folder, with what that needs and the shipped demonstrations."""
    for part in ("algos/demos", "plainrl", "support"):
        shutil.copytree(ROOT / part, folder / part, dirs_exist_ok=True)
    shutil.copy(ROOT / "common.py", folder)
    path = folder / f"{script}.py"
    path.write_text(apply(diff, (ROOT / "algos" / path.name).read_text("utf-8")), "utf-8")
    return path


def after_each_iteration(check: Callable[[common.Checkpoint], None]) -> Any:
    """Inside `with`, any script calls `check` when it has logged a round."""
    end_round = common.Run.end_round

    def end_round_and_check(run: common.Run, metrics: dict[str, float]) -> None:
        end_round(run, metrics)
        check(run.checkpoint)

    return mock.patch.object(common.Run, "end_round", end_round_and_check)
