"""One run of a variant on a task. A finished run is found again by its identity, and never repeated."""

import functools
import hashlib
import importlib.metadata
import json
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from benchmarks import patching
from benchmarks.patching import ROOT
from benchmarks.scoreboard.families import Task
from benchmarks.scoreboard.forking import run_without_presets
from benchmarks.staleness import code_digest
from benchmarks.sweep import resolve

RUNS = ROOT / "runs" / "scoreboard"
SHARED_FILES = ("common.py", "support/**/*.py", "algos/demos/*.npz", "benchmarks/tasks.py")
LIBRARIES = ("torch", "gymnasium", "mujoco", "numpy")


class Variant(NamedTuple):
    """A script in algos/, changed by flags, by a diff (see patching.py), or not at all."""

    script: str
    flags: str = ""
    diff: str = ""


def digest(*parts: object) -> str:
    """A short name that differs if any part does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@functools.cache
def shared_identity() -> str:
    """Of what every run depends on besides its script."""
    files = [path for pattern in SHARED_FILES for path in sorted(ROOT.glob(pattern))]
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    return digest(contents, [importlib.metadata.version(name) for name in LIBRARIES])


@functools.cache
def snapshot(script: str, diff: str) -> Path:
    """A copy of the changed script and of what it imports, so that an edit during a comparison reaches no run."""
    source = patching.apply(diff, (ROOT / "algos" / f"{script}.py").read_text("utf-8"))
    folder = RUNS / "code" / digest(code_digest(source), shared_identity())
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        if not (folder / f"{script}.py").exists():
            (folder / "benchmarks").mkdir(exist_ok=True)
            shutil.copy(ROOT / "benchmarks" / "tasks.py", folder / "benchmarks")
            patching.patched_copy(script, diff, folder)
    return folder / f"{script}.py"


def folder_of(variant: Variant, task: Task, seed: int) -> Path:
    """Where this run is kept. Other code, flags or demonstrations, or another start, give another folder."""
    code = snapshot(variant.script, variant.diff).parent.name
    words = _flags(variant, task, seed)
    demos = [digest(Path(resolve(word, seed)).read_bytes()) for word in words if word.startswith("@")]
    start = folder_of(*_start_of(task), seed).name if task.start else None
    return RUNS / f"{task.name}__{variant.script}-{digest(code, words, demos, start)}__{seed}"


def finish(variant: Variant, task: Task, seed: int) -> Path:
    """Do the run unless it is done, and return its folder."""
    folder = folder_of(variant, task, seed)
    with filelock.FileLock(f"{folder}.lock"):  # another comparison may want the same run
        if (folder / "result.json").exists():
            return folder
        flags = [resolve(word, seed) for word in _flags(variant, task, seed)]
        if task.start:
            flags += ["--init-from", str(finish(*_start_of(task), seed))]
        shutil.rmtree(folder, ignore_errors=True)  # a stopped run starts again, so that its seed alone repeats it
        folder.mkdir()
        log = folder / "output.txt"
        run_without_presets(snapshot(variant.script, variant.diff), [*flags, "--run-dir", str(folder)], log)
        if not (folder / "result.json").exists():
            ending = log.read_text("utf-8").splitlines()[-3:]
            raise RuntimeError("\n".join([f"it gave no result, and {log} ends:", *ending]))
    return folder


def score(variant: Variant, task: Task, seed: int) -> float:
    """The final policy's mean return or success rate, on the task's scale from 0 to 1. It is not clipped."""
    result = json.loads((finish(variant, task, seed) / "result.json").read_text("utf-8"))
    episodes = result["eval_successes" if task.measure == "success" else "eval_returns"]
    normalised = (np.mean(episodes) - task.low) / (task.high - task.low)
    return round(float(normalised), 4)


def _flags(variant: Variant, task: Task, seed: int) -> list[str]:
    fixed = f"--env-id {task.env_id} --seed {seed} --eval-episodes {task.episodes} --device cpu"
    return shlex.split(f"{task.flags} {variant.flags} {fixed}")


def _start_of(task: Task) -> tuple[Variant, Task]:
    script, _, flags = task.start.partition(" ")
    return Variant(script), task._replace(flags=flags, start="")
