"""Run the experiments whose result is missing or stale, and keep a small file for each in benchmarks/results.

python -m benchmarks.sweep --only hopper --workers 2
"""

import fnmatch
import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tyro
from plainrl.support.study.jobs import finish_run, run_all
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import hopper_demos, scripted, staleness
from benchmarks.experiments import EXPERIMENTS, EXPERTS, Experiment
from benchmarks.patching import ROOT, patched_copy
from plainrl import common, support

RESULTS, RUNS = ROOT / "benchmarks" / "results", ROOT / "runs" / "benchmarks"


def fingerprint(experiment: Experiment) -> str:
    """Of the experiment and the code that trains it, so that a change to either starts its runs anew."""
    files = [ROOT / "common.py", *sorted(ROOT.glob("support/**/*.py")), ROOT / "benchmarks" / "tasks.py"]
    files += ROOT.glob(f"algos/{experiment.command.split()[0]}.py")  # a peer has no file there
    texts = [experiment.command, experiment.diff, *(file.read_text("utf-8") for file in files)]
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


def run(name: str, experiment: Experiment, seed: int, *flags: object) -> Path:
    """Run an experiment in a new folder under RUNS, or go on with a run of it that was stopped."""
    script, *given = (resolve(word, seed) for word in shlex.split(experiment.command))
    (parent := RUNS / f"{name}__{seed}").mkdir(parents=True, exist_ok=True)
    prefix = f"{fingerprint(experiment)}-"
    checkpoints = parent.glob(f"{prefix}*/checkpoint.pt")
    stopped = [path.parent for path in checkpoints if not path.with_name("result.json").exists()]
    folder = stopped[0] if stopped else Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    path = patched_copy(script, experiment.diff, folder) if experiment.diff else ROOT / "algos" / f"{script}.py"
    program = ["-m", script] if "." in script else [path]  # a peer is a module of this package
    words = [*program, *given, "--seed", seed, "--eval-episodes", experiment.episodes, "--device", "cpu", *flags]
    search_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])  # a peer is found only by this
    finish_run(list(map(str, words)), folder, cwd=ROOT, env=os.environ | {"PYTHONPATH": search_path})
    return folder


def resolve(word: str, seed: int) -> str:
    """@EXPERT and %EXPERIMENT as paths on this machine, made on first use, so that workers need no shared disk."""
    if word[0] not in "@%":
        return word
    name = word[1:]
    RUNS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(RUNS / f"{name}.lock"):  # workers in other processes may share this clone
        if word[0] == "%":
            results = RUNS.glob(f"{name}__{seed}/{fingerprint(EXPERIMENTS[name])}-*/result.json")  # of today's code
            finished = sorted(results, key=lambda path: path.stat().st_mtime)
            return str(finished[-1].parent if finished else run(name, EXPERIMENTS[name], seed))
        path = RUNS / f"{name}.npz"  # other libraries' files must be put there by hand
        if not path.exists() and name in EXPERTS:
            run(name, EXPERTS[name], 100, "--save-demos", path)
        elif not path.exists() and name in scripted.EXPERTS:
            scripted.record(name, path)
        elif not path.exists() and name == "seals":
            hopper_demos.write(path, seals=True)
        return str(path)


def provenance() -> dict[str, Any]:
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    info = Path("/proc/cpuinfo")
    names = [x for x in info.read_text("utf-8").splitlines() if x.startswith("model name")] if info.exists() else []
    cpu = names[0].split(": ")[1] if names else platform.processor()
    lack = "" if common.CPU_HAS_BFLOAT16 else " without bfloat16"  # a virtual machine's CPU may not name its model
    return {"commit": commit.stdout.strip(), "cpu": cpu + lack}


def learning_curve(folder: Path, points: int = 40, tag: str = "charts/episodic_return") -> list[list[float]]:
    """[step, the tag's mean] over equal stretches of the run."""
    events = EventAccumulator(str(folder)).Reload()
    if tag not in events.Tags()["scalars"]:
        return []
    curve = np.array([(x.step, x.value) for x in events.Scalars(tag)])
    parts = np.array_split(curve, min(points, len(curve)))
    return [[int(part[-1, 0]), float(f"{part[:, 1].mean():.5g}")] for part in parts]


def humanoid_distance(recording: Path) -> float:
    """Metres forward in a mean episode of Humanoid-v4. Its observations hide its position, but its rewards tell."""
    with np.load(recording) as steps:
        speeds = (steps["rewards"] - 5 + 0.1 * np.square(steps["actions"]).sum(1)) / 1.25  # of its centre of mass
        episodes = (steps["terminations"] | steps["truncations"]).sum()
    return float(0.015 * speeds.sum() / episodes)  # a step lasts 0.015 s


def measure(name: str, experiment: Experiment, seed: int) -> dict[str, Any]:
    """What a worker does. The record comes back as a value, not as a file."""
    recording = RUNS / f"{name}__{seed}.npz"
    flags = ["--save-demos", recording, "--overwrite"] if experiment.travels else []
    record = provenance() | {"identity": staleness.identity(experiment)}
    folder = run(name, experiment, seed, *flags)
    return record_of(folder, record | ({"distance": humanoid_distance(recording)} if experiment.travels else {}))


def record_of(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    result = json.loads((folder / "result.json").read_text("utf-8"))
    returns = np.array(result["eval_returns"])
    record |= {key: result[key] for key in ("steps", "expert_return", "versions")}
    success = np.mean(result.get("eval_successes", returns > 0))
    record |= {"return": returns.mean(), "success": success, "length": np.mean(result["eval_lengths"])}
    evaluations = [learning_curve(folder, tag=f"eval/{x}") for x in ("success_rate", "episodic_return")]
    record["evaluations"] = evaluations[0] or evaluations[1]
    record["resumed"] = len(list(folder.glob("events.*"))) > 1  # then its seed alone does not repeat it
    return record | {"seconds": round(result["seconds"]), "curve": learning_curve(folder)}


def save(name: str, record: dict[str, Any]) -> None:
    support.files.write_atomically(RESULTS / f"{name}.json", json.dumps(record).encode() + b"\n")


def random_return(env_id: str) -> float:
    """The mean of 100 episodes of uniformly random actions. It is measured once, and kept with the results."""
    if not (path := RESULTS / f"random-{common.env_name(env_id)}.json").exists():
        env, total = common.make_env(common.RunArgs(env_id)), 0.0
        env.action_space.seed(0)
        for seed in range(100):
            env.reset(seed=seed)
            ended = False
            while not ended:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total, ended = total + float(reward), terminated or truncated
        save(path.stem, {"return": total / 100})
    return json.loads(path.read_text("utf-8"))["return"]


def is_measured(job: str, experiment: Experiment) -> bool:
    path = RESULTS / f"{job}.json"
    return path.exists() and not staleness.is_stale(experiment, json.loads(path.read_text("utf-8")))


def main(only: str = "", workers: int = 1, scheduler: str | None = None) -> None:
    """Run what has not been measured with today's script. To repeat any other run, delete its result's file.

    Args:
        only: run the jobs whose NAME__SEED holds this text, in which * matches anything
        workers: runs at a time on this machine; give each a core
        scheduler: the address of a Dask scheduler, whose workers then do the runs
    """
    jobs = {f"{name}__{seed}": (name, x, seed) for name, x in EXPERIMENTS.items() for seed in x.seeds}
    common.require(chosen := fnmatch.filter(jobs, f"*{only}*"), f"No experiment's NAME__SEED holds {only}.")
    due = [job for job in chosen if not is_measured(job, jobs[job][1])]
    failed = 0
    for later in (False, True):  # a run that starts from another comes after it
        batch = {job: partial(measure, *jobs[job]) for job in due if ("%" in jobs[job][1].command) == later}
        failed += run_all(batch, save, workers, scheduler)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    from benchmarks import sweep  # so that a Dask worker is sent `measure` by its name, and uses its own folders

    with common.report_errors():
        tyro.cli(sweep.main)
