"""Steps a second against the bare simulator, Stable-Baselines3 and EnvPool. Use an idle machine.

pip install ".[peers,envpool]"
python -m benchmarks.speed
"""

import contextlib
import importlib.metadata
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from algos import a2c, ppo, ppo_lstm, sac, trpo
from benchmarks.sweep import RESULTS, provenance, save
from plainrl import common

HOPPER, ANT, CARTPOLE = "Hopper-v4", "Ant-v4", "CartPole-v1"


def settings(script: Any, env_id: str, **changes: Any) -> Any:
    """The script's own settings for the env."""
    return script.Args(env_id, **script.PRESETS.get(common.env_name(env_id), {}) | {"device": "cpu"} | changes)


def ours(script: Any, env_id: str, steps: int, **changes: Any) -> float:
    """The rate from the end of the first round to the end of the last, so that starting up does not count."""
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
    """The same algorithm in Stable-Baselines3 or sb3-contrib, with the same batches, passes and widths."""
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
    model = make_peer(script, settings(script, env_id), processes).learn(1)  # the first round
    first, start = model.num_timesteps, time.perf_counter()
    model.learn(steps - first, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    model.env.close()
    return (model.num_timesteps - first) / seconds


def theirs_at_best(env_id: str, steps: int) -> float:
    """PPO's rate with the faster of its vector envs: all copies in one process, or each in its own."""
    return max(theirs(ppo, env_id, steps, processes) for processes in (False, True))


def versus(script: Any, env_id: str, steps: int, **changes: Any) -> tuple[Callable, Callable]:
    return partial(ours, script, env_id, steps, **changes), partial(theirs, script, env_id, steps)


OUR_PPO = partial(ours, ppo)
PPO_HOPPER = partial(OUR_PPO, HOPPER, 40_960)
# name: the work, what it is set against, and the two sides
RACES: dict[str, tuple[str, str, Callable, Callable]] = {
    "bare": ("`ppo.py`, Hopper", "the bare simulator", PPO_HOPPER, partial(bare, HOPPER, 40_960)),
    **{
        f"ppo-{env}": (
            f"`ppo.py`, {env}",
            "SB3",
            partial(OUR_PPO, env_id, 122_880),
            partial(theirs_at_best, env_id, 122_880),
        )
        for env, env_id in (("Hopper", HOPPER), ("Ant", ANT))
    },
    "ppo-CartPole": ("`ppo.py`, CartPole", "SB3", *versus(ppo, CARTPOLE, 122_880)),
    **{
        f"{name}-{env}": (f"`{name}.py`, {env}", peer, *versus(script, env_id, steps))
        for name, script, peer in (("a2c", a2c, "SB3"), ("trpo", trpo, "sb3-contrib"))
        for env, env_id, steps in (("Hopper", HOPPER, 40_960), ("CartPole", CARTPOLE, 61_440))
    },
    "ppo_lstm": ("`ppo_lstm.py`, CartPole", "sb3-contrib", *versus(ppo_lstm, CARTPOLE, 6144)),
    "sac": ("`sac.py`, Hopper", "SB3", *versus(sac, HOPPER, 2000, learning_starts=0)),
    "envpool": ("`ppo.py --vector envpool`, Hopper", "`sync`", partial(PPO_HOPPER, vector="envpool"), PPO_HOPPER),
}


def main(repeats: int = 3) -> None:
    """Time each race that has no file in benchmarks/results. The sides take turns."""
    versions = {name: importlib.metadata.version(name) for name in ("stable-baselines3", "sb3-contrib", "envpool")}
    for name, (*_, one, other) in RACES.items():
        if not (RESULTS / f"speed-{name}.json").exists():
            rates = np.round([(one(), other()) for _ in range(repeats)], 1).tolist()
            save(f"speed-{name}", provenance() | {"versions": versions, "rates": rates})
            print(name, *rates, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
