"""Time to a good Hopper policy, against Stable-Baselines3's PPO and imitation's GAIL. Use an idle machine.

python -m benchmarks.sooner ppo
python -m benchmarks.sooner gail --peer-python OTHER/bin/python     (see imitation_gail.py)
"""

import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import tyro

import common
from algos import gail, ppo
from benchmarks.patching import after_each_round
from benchmarks.speed import settings
from benchmarks.stopwatch import HOPPER, Stopwatch
from benchmarks.sweep import ROOT, provenance, random_return, save

# name: the goal, the peer, the multiple of our median time that the peer is given, and the seeds
CONTESTS = {
    "ppo": ("`ppo.py` to a return of 3,000", "SB3's PPO", 4, (1, 2, 3, 4, 5)),
    "gail": ("`gail.py` to 0.9 normalised, from 4 episodes", "imitation's GAIL", 10, (1, 2, 3)),
}


def ours(name: str, goal: float, seed: int, **changes: Any) -> dict[str, Any]:
    script: Any = {"ppo": ppo, "gail": gail}[name]
    watch = Stopwatch(goal, math.inf)

    def check(checkpoint: common.Checkpoint) -> None:
        watch.check(checkpoint.step, common.Policy(checkpoint.agent, checkpoint.envs.edge, torch.device("cpu")))

    with tempfile.TemporaryDirectory() as folder, after_each_round(check), watch:
        script.train(settings(script, HOPPER, seed=seed, run_dir=folder, eval_episodes=0, **changes))
    return watch.result


def stable_baselines(goal: float, limit: float, seed: int) -> dict[str, Any]:
    """Its defaults, with VecNormalize, for up to 1M steps."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    envs: Any = VecNormalize(make_vec_env(HOPPER, seed=seed))
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu")
    with (watch := Stopwatch(goal, limit)):
        while model.num_timesteps < 1_000_000:
            model.learn(1, reset_num_timesteps=False)  # one round
            watch.check(model.num_timesteps, lambda x: model.predict(envs.normalize_obs(x), deterministic=True)[0])
    return watch.result


def imitation(python: str, goal: float, limit: float, seed: int) -> dict[str, Any]:
    argv = [python, "-m", "benchmarks.imitation_gail", str(seed), str(goal), str(limit)]
    return json.loads(subprocess.check_output(argv, cwd=ROOT).splitlines()[-1])


def gail_goal() -> float:
    args, floor = common.DemoArgs(HOPPER, num_demos=4), random_return(HOPPER)
    expert: Any = common.load_demos(args, common.make_env(args)).mean_return
    return floor + 0.9 * (float(expert) - floor)


def main(name: Literal["ppo", "gail"], /, peer_python: str = sys.executable, margin: float = 1.05) -> None:
    """Two runs at a time, with a thread each.

    Args:
        name: the contest
        peer_python: a Python that has the imitation library
        margin: multiplies the time that a peer is given; a run stopped there has only a lower bound
    """
    (*_, patience, seeds), record = CONTESTS[name], provenance()
    goal, changes = (3000.0, {}) if name == "ppo" else (gail_goal(), {"num_demos": 4})
    peer: Any = stable_baselines if name == "ppo" else partial(imitation, peer_python)
    with ProcessPoolExecutor(2) as pool:
        record["ours"] = list(pool.map(partial(ours, name, goal, **changes), seeds))
        limit = margin * patience * np.median([result["seconds"] for result in record["ours"]])
        record["theirs"] = list(pool.map(partial(peer, goal, float(limit)), seeds))
    save(f"sooner-{name}", record)


if __name__ == "__main__":
    tyro.cli(main)
