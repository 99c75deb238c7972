"""Time to a good Hopper policy, against Stable-Baselines3's PPO and imitation's GAIL. Use an idle machine.

python -m benchmarks.sooner ppo
python -m benchmarks.sooner gail --peer-python OTHER/bin/python     (see imitation_gail.py)
python -m benchmarks.sooner gail-seals --peer-python OTHER/bin/python
"""

import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, Literal

import torch
import tyro

from algos import gail, ppo
from benchmarks import hopper_demos
from benchmarks.patching import after_each_iteration
from benchmarks.speed import settings
from benchmarks.staleness import script_digest
from benchmarks.stopwatch import HOPPER, SEALS, Stopwatch
from benchmarks.sweep import ROOT, provenance, random_return, save
from plainrl import common, support

# name: the goal, the peer, and the seeds
CONTESTS = {
    "ppo": ("`ppo.py` to a return of 3,000", "SB3's PPO", (1, 2, 3, 4, 5)),
    "gail": ("`gail.py` to 0.9 normalised, from 4 episodes", "imitation's GAIL", (1, 2, 3)),
    "gail-seals": ("`gail.py` to the same return on seals/Hopper-v1", "imitation's GAIL", (1, 2, 3)),
}


def timed_script(name: str) -> str:
    """Our side of this contest."""
    return name.removesuffix("-seals")


def ours(name: str, goal: float, seed: int, **changes: Any) -> dict[str, Any]:
    script: Any = ppo if name == "ppo" else gail
    watch = Stopwatch(goal, math.inf, changes.get("env_kwargs", "{}"))

    def check(checkpoint: common.Checkpoint) -> None:
        watch.check(checkpoint.step, common.Policy(checkpoint.agent, checkpoint.envs.edge, torch.device("cpu")))

    with tempfile.TemporaryDirectory() as folder, after_each_iteration(check), watch:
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
    with (watch := Stopwatch(goal, limit, "{}")):
        while model.num_timesteps < 1_000_000:
            model.learn(1, reset_num_timesteps=False)  # one iteration
            watch.check(model.num_timesteps, lambda x: model.predict(envs.normalize_obs(x), deterministic=True)[0])
    return watch.result


def imitation(python: str, goal: float, limit: float, seed: int, **task: str) -> dict[str, Any]:
    given = json.dumps({"goal": goal, "limit": limit, "seed": seed, **task})
    output = subprocess.check_output([python, "-m", "benchmarks.imitation_gail", given], cwd=ROOT)
    return json.loads(output.splitlines()[-1])


def main(name: Literal["ppo", "gail", "gail-seals"], /, peer_python: str = sys.executable, limit: float = 400) -> None:
    """Two runs at a time, with a core each.

    Args:
        name: the contest
        peer_python: a Python that has the imitation library
        limit: the seconds that a peer's run is given; a run stopped there has only a lower bound
    """
    *_, seeds = CONTESTS[name]
    record = provenance() | {"script": script_digest(timed_script(name))}
    with tempfile.TemporaryDirectory() as folder, support.cores.shared_among(2), ProcessPoolExecutor(2) as pool:
        goal = 3000.0
        task: dict[str, Any] = {}
        peer: Any = stable_baselines
        if name != "ppo":
            task = {"demos": f"{folder}/demos.npz", "env_kwargs": SEALS if name == "gail-seals" else "{}"}
            expert_return = hopper_demos.write(task["demos"], seals=name == "gail-seals")
            floor = random_return(HOPPER)
            goal = floor + 0.9 * (expert_return - floor)
            peer = partial(imitation, peer_python, **task)
        record["ours"] = list(pool.map(partial(ours, name, goal, **task), seeds))
        record["theirs"] = list(pool.map(partial(peer, goal, limit), seeds))
    save(f"sooner-{name}", record)


if __name__ == "__main__":
    tyro.cli(main)
