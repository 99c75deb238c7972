"""Memory over a long run, and the time to load demonstrations as they grow. Linux only; use an idle machine.

python -m benchmarks.resources loading
python -m benchmarks.resources gail
python -m benchmarks.resources ppo_lstm
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import common
from algos import gail, ppo_lstm
from benchmarks.sweep import RESULTS, ROOT, provenance


def memory(script: str, folder: str) -> dict[str, Any]:
    """Resident megabytes in each tenth of a run on CartPole, ten times as long as the default."""
    steps = 10 * {"gail": gail, "ppo_lstm": ppo_lstm}[script].Args.total_timesteps
    argv = [sys.executable, f"algos/{script}.py", "--total-timesteps", str(steps), "--run-dir", folder]
    sizes = []
    with subprocess.Popen([*argv, "--eval-episodes", "0"], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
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
            common.load_demos(args, env, ROOT / "algos" / "demos", "ppo")
            times.append(time.perf_counter() - start)
        seconds[rows] = round(min(times), 3)
    return {"seconds": seconds}


def main(what: Literal["loading", "gail", "ppo_lstm"], /) -> None:
    with tempfile.TemporaryDirectory() as folder:
        record = provenance() | (loading(folder) if what == "loading" else memory(what, folder))
    (RESULTS / f"resources-{what}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
