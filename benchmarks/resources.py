"""Memory and time as the work grows. Linux only; use an idle machine.

python -m benchmarks.resources {loading,scaling,peak,gail,ppo_lstm}
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from algos import gail, ppo_lstm
from benchmarks.staleness import script_digest
from benchmarks.sweep import ROOT, provenance, save
from plainrl import common


def memory(script: str, folder: str) -> dict[str, Any]:
    """Resident megabytes in each tenth of a run on CartPole, ten times as long as the default."""
    steps = 10 * {"gail": gail, "ppo_lstm": ppo_lstm}[script].Args.total_timesteps
    argv = [sys.executable, f"algos/{script}.py", "--total-timesteps", str(steps), "--run-dir", folder]
    sizes = []
    with subprocess.Popen([*argv, "--eval-episodes", "0"], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text("utf-8")):
            sizes.append(int(found[1]) / 1024)
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{script}.py failed")
    return {"steps": steps, "megabytes": [round(np.median(part), 1) for part in np.array_split(sizes, 10)]}


def loading(folder: str) -> dict[str, Any]:
    """Seconds to load Hopper-sized rows in imitation's layout, which needs the most rearranging. Best of 3."""
    args, rng, seconds = common.DemoArgs("Hopper-v4", demos=f"{folder}/demos.npz"), np.random.default_rng(0), {}
    env = common.make_env(args)
    for rows in (10**6, 10**7):
        obs, acts = rng.random((rows + rows // 100, 11), np.float32), rng.random((rows, 3), np.float32)
        np.savez(f"{folder}/demos.npz", obs=obs, acts=acts, indices=np.arange(100, rows, 100))
        times = []
        for _ in range(3):
            start = time.perf_counter()
            common.load_demos(args, env)
            times.append(time.perf_counter() - start)
        seconds[rows] = round(min(times), 3)
    return {"seconds": seconds}


def cost(folder: str, *flags: object) -> dict[str, float]:
    """The training time and the peak resident size of gail.py on Hopper."""
    run_dir = tempfile.mkdtemp(dir=folder)
    argv = [sys.executable, "algos/gail.py", "--env-id", "Hopper-v4", "--run-dir", run_dir, *map(str, flags)]
    _, status, usage = os.wait4(subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("gail.py failed")
    seconds = json.loads(Path(run_dir, "result.json").read_text("utf-8"))["seconds"]
    return {"seconds": round(seconds, 2), "peak MB": round(usage.ru_maxrss / 1024)}


def scaling(folder: str) -> dict[str, Any]:
    """Two iterations at the default sizes, and with each size ten times as large."""

    def two_iterations(envs: int = 16, steps: int = 128, copies: int = 1) -> dict[str, float]:
        demos = np.load(ROOT / "algos" / "demos" / "Hopper-v4.npz")
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        tiled: Any = {key: np.concatenate([demos[key]] * copies) for key in keys}
        np.savez(f"{folder}/demos.npz", **tiled)
        sizes = ["--num-envs", envs, "--num-steps", steps, "--total-timesteps", 2 * envs * steps]
        return cost(folder, *sizes, "--demos", f"{folder}/demos.npz", "--eval-episodes", 0)

    base = two_iterations()
    large = {
        "envs": two_iterations(envs=160),
        "batch": two_iterations(steps=1280),
        "demonstrations": two_iterations(copies=10),
    }
    return {"tenfold": {what: {unit: [base[unit], x[unit]] for unit in base} for what, x in large.items()}}


def peak(folder: str) -> dict[str, Any]:
    return {"megabytes": cost(folder)["peak MB"]}


def script_of(what: str) -> str:
    """The script whose code this measurement is of."""
    return "ppo_lstm" if what == "ppo_lstm" else "gail"


def main(what: Literal["loading", "scaling", "peak", "gail", "ppo_lstm"], /) -> None:
    measures = {f.__name__: f for f in (loading, scaling, peak)}
    record = provenance() | {"script": script_digest(script_of(what))}
    with tempfile.TemporaryDirectory() as folder:
        record |= measures[what](folder) if what in measures else memory(what, folder)
    save(f"resources-{what}", record)


if __name__ == "__main__":
    tyro.cli(main)
