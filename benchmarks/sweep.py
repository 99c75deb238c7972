"""Run the experiments that have no result yet, and keep a small file for each in benchmarks/results.

python -m benchmarks.sweep --only hopper --workers 2
"""

import fnmatch
import json
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

from benchmarks import scripted
from benchmarks.experiments import EXPERIMENTS, EXPERTS

ROOT = Path(__file__).resolve().parents[1]
RESULTS, RUNS = ROOT / "benchmarks" / "results", ROOT / "runs" / "benchmarks"
recording = threading.Lock()


def run_script(command: str, folder: Path, *flags: object) -> None:
    """Run a command from the start, in a folder under RUNS."""
    script, *given = (str(demonstrations(x[1:])) if x[0] == "@" else x for x in shlex.split(command))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    argv = [sys.executable, f"algos/{script}.py", *given, "--run-dir", str(folder), *map(str, flags)]
    with (folder / "output.txt").open("w") as log:
        subprocess.run(argv, cwd=ROOT, stdout=log, stderr=log, check=True)


def demonstrations(name: str) -> Path:
    """An expert's episodes, recorded on first use. Other libraries' files must be put there by hand."""
    path = RUNS / f"{name}.npz"
    with recording:
        if not path.exists() and name in EXPERTS:
            run_script(EXPERTS[name], RUNS / name, "--seed", 100, "--save-demos", path)
        elif not path.exists() and name in scripted.EXPERTS:
            RUNS.mkdir(parents=True, exist_ok=True)
            scripted.record(name, path)
    return path


def provenance() -> dict[str, Any]:
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    info = Path("/proc/cpuinfo")
    names = [x for x in info.read_text().splitlines() if x.startswith("model name")] if info.exists() else []
    return {"commit": commit.stdout.strip(), "cpu": names[0].split(": ")[1] if names else platform.processor()}


def learning_curve(folder: Path, points: int = 40) -> list[list[float]]:
    """[step, mean training return] over equal stretches of the run."""
    events = EventAccumulator(str(folder)).Reload()
    if "charts/episodic_return" not in events.Tags()["scalars"]:
        return []
    curve = np.array([(x.step, x.value) for x in events.Scalars("charts/episodic_return")])
    return [[int(part[-1, 0]), round(part[:, 1].mean(), 3)] for part in np.array_split(curve, min(points, len(curve)))]


def measure(name: str, seed: int) -> bool:
    experiment, folder, record = EXPERIMENTS[name], RUNS / f"{name}__{seed}", provenance()
    try:
        run_script(experiment.command.format(seed=seed), folder, "--seed", seed, "--eval-episodes", experiment.episodes)
    except subprocess.CalledProcessError:
        tqdm.write(f"{name}, seed {seed}, failed: see {folder / 'output.txt'}")
        return False
    result = json.loads((folder / "result.json").read_text())
    returns = np.array(result["eval_returns"])
    record |= {key: result[key] for key in ("steps", "expert_return", "versions")}
    record |= {"return": returns.mean(), "success": (returns > 0).mean(), "length": np.mean(result["eval_lengths"])}
    record |= {"seconds": round(result["seconds"]), "curve": learning_curve(folder)}
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{folder.name}.json").write_text(json.dumps(record) + "\n")
    return True


def main(only: str = "", workers: int = 1) -> None:
    """Run what is not yet measured. To measure something again, delete its files in benchmarks/results.

    Args:
        only: run the jobs whose NAME__SEED holds this text, in which * matches anything
        workers: runs at a time, one thread each
    """
    jobs = [
        (name, seed)
        for name, experiment in EXPERIMENTS.items()
        for seed in experiment.seeds
        if fnmatch.fnmatch(f"{name}__{seed}", f"*{only}*") and not (RESULTS / f"{name}__{seed}.json").exists()
    ]
    with ThreadPoolExecutor(workers) as pool:
        done = list(tqdm(pool.map(lambda job: measure(*job), jobs), total=len(jobs), unit="run", disable=None))
    sys.exit(0 if all(done) else 1)


if __name__ == "__main__":
    tyro.cli(main)
