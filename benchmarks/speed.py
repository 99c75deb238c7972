"""Steps a second against the bare simulator, Stable-Baselines3 and EnvPool. Use an idle machine.

pip install ".[peers,envpool]"
python -m benchmarks.speed
"""

import contextlib
import importlib.metadata
import io
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from algos import a2c, ppo, ppo_lstm, sac, trpo
from benchmarks.staleness import script_digest
from benchmarks.sweep import RESULTS, provenance, save
from plainrl import common

HOPPER, ANT, CARTPOLE = "Hopper-v4", "Ant-v4", "CartPole-v1"


def settings(script: Any, env_id: str, **changes: Any) -> Any:
    """The script's own settings for the env."""
    return script.Args(env_id, **script.PRESETS.get(common.env_name(env_id), {}) | {"device": "cpu"} | changes)


def ours(script: Any, env_id: str, steps: int, **changes: Any) -> float:
    """The rate from the end of the first iteration to the end of the last, so that starting up does not count."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        script.train(settings(script, env_id, total_timesteps=steps, run_dir=folder, eval_episodes=0, **changes))
        first, *_, last = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def bare(env_id: str, steps: int) -> float:
    """gymnasium.make's env, with random actions drawn beforehand."""
    env: Any = common.make_env(common.RunArgs(env_id)).env
    actions = [env.action_space.sample() for _ in range(steps)]
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - start)


def make_peer(script: Any, args: Any, processes: bool = False) -> Any:
    """The same algorithm in Stable-Baselines3 or sb3-contrib, with the same batches, epochs and widths."""
    import sb3_contrib as contrib
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    vector: Any = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if processes else {}
    envs: Any = make_vec_env(lambda: common.make_env(args).env, args.num_envs, seed=args.seed, **vector)
    width, shared = args.hidden_size, {"gamma": args.gamma, "learning_rate": args.learning_rate, "device": "cpu"}
    if script is sac:
        updates = round(args.update_ratio * args.num_envs * args.num_steps)
        shared |= {"train_freq": args.num_steps, "gradient_steps": updates, "batch_size": args.batch_size}
        return sb3.SAC("MlpPolicy", envs, learning_starts=0, policy_kwargs={"net_arch": [width] * 2}, **shared)
    envs = VecNormalize(envs, gamma=args.gamma)
    shared |= {"n_steps": args.num_steps, "gae_lambda": args.gae_lambda, "policy_kwargs": {"net_arch": [width] * 2}}
    if script is a2c:
        return sb3.A2C("MlpPolicy", envs, use_rms_prop=False, normalize_advantage=True, **shared)
    shared["batch_size"] = args.num_envs * args.num_steps // args.num_minibatches
    if script is trpo:
        shared |= {"cg_max_steps": args.cg_steps, "n_critic_updates": args.update_epochs, "target_kl": args.max_kl}
        return contrib.TRPO("MlpPolicy", envs, **shared)
    if script is ppo:
        return sb3.PPO("MlpPolicy", envs, n_epochs=args.update_epochs, **shared)
    one_lstm = {"shared_lstm": True, "enable_critic_lstm": False, "lstm_hidden_size": width}
    shared["policy_kwargs"] = one_lstm | {"net_arch": [width], "activation_fn": torch.nn.Tanh}
    return contrib.RecurrentPPO("MlpLstmPolicy", envs, n_epochs=args.update_epochs, **shared)


def theirs(script: Any, env_id: str, steps: int, processes: bool = False) -> float:
    torch.set_num_threads(1)
    model = make_peer(script, settings(script, env_id), processes).learn(1)  # the first iteration
    first, start = model.num_timesteps, time.perf_counter()
    model.learn(steps - first, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    model.env.close()
    return (model.num_timesteps - first) / seconds


def theirs_at_best(script: Any, env_id: str, steps: int) -> float:
    """The peer's rate with the faster of its vector envs: all copies in one process, or each in its own."""
    return max(theirs(script, env_id, steps, processes) for processes in (False, True))


class Race(NamedTuple):
    """Two ways to do the same work. Each side gives its steps a second."""

    script: str  # whose code decides whether a result is stale
    work: str
    against: str
    one: Callable[[], float]
    other: Callable[[], float]


def versus(script: Any, env_id: str, steps: int, **changes: Any) -> Race:
    """A script against its peer. CartPole's steps are too quick to gain from processes."""
    name = script.__name__.rpartition(".")[2]
    peer = "sb3-contrib" if script in (trpo, ppo_lstm) else "SB3"
    one = partial(ours, script, env_id, steps, **changes)
    other = partial(theirs if env_id == CARTPOLE else theirs_at_best, script, env_id, steps)
    return Race(name, f"`{name}.py`, {common.env_name(env_id)}", peer, one, other)


PPO_HOPPER = partial(ours, ppo, HOPPER, 40_960)
RACES = {
    "ppo-Hopper": versus(ppo, HOPPER, 40_960),
    "ppo-Ant": versus(ppo, ANT, 20_480),
    "ppo-CartPole": versus(ppo, CARTPOLE, 81_920),
    "a2c-Hopper": versus(a2c, HOPPER, 20_480),
    "a2c-Ant": versus(a2c, ANT, 20_480),
    "a2c-CartPole": versus(a2c, CARTPOLE, 81_920),
    "trpo-Hopper": versus(trpo, HOPPER, 40_960),
    "trpo-Ant": versus(trpo, ANT, 20_480),
    "trpo-CartPole": versus(trpo, CARTPOLE, 81_920),
    "ppo_lstm": versus(ppo_lstm, CARTPOLE, 20_480),
    "sac-Hopper": versus(sac, HOPPER, 1000, learning_starts=0),
    "sac-Ant": versus(sac, ANT, 1000, learning_starts=0),
    "bare": Race("ppo", "`ppo.py`, Hopper", "one bare simulator", PPO_HOPPER, partial(bare, HOPPER, 40_960)),
    "envpool": Race(
        "ppo", "`ppo.py --vector envpool`, Hopper", "`sync`", partial(PPO_HOPPER, vector="envpool"), PPO_HOPPER
    ),
}


def is_measured(name: str) -> bool:
    """Whether the race has a result, from today's script."""
    path = RESULTS / f"speed-{name}.json"
    return path.exists() and json.loads(path.read_text("utf-8")).get("script") == script_digest(RACES[name].script)


def main(repeats: int = 3) -> None:
    """Time each race whose result is missing or stale. The sides take turns."""
    versions = {name: importlib.metadata.version(name) for name in ("stable-baselines3", "sb3-contrib", "envpool")}
    for name, race in RACES.items():
        if not is_measured(name):
            rates = np.round([(race.one(), race.other()) for _ in range(repeats)], 1).tolist()
            record = {"script": script_digest(race.script), "versions": versions, "rates": rates}
            save(f"speed-{name}", provenance() | record)
            print(name, *rates, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
