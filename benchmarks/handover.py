"""Does PPO keep a cloned recurrent policy's skill, and does the clone save it steps?

python -m benchmarks.handover
"""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tyro

import common
from algos import bc_lstm, ppo_lstm
from benchmarks.patching import after_each_round
from benchmarks.sweep import RESULTS, RUNS, provenance, save

ENV_ID, GOAL, FIRST_UPDATES = "benchmarks.tasks:CartPoleNoVelocity-v1", 475, 20
Scores = list[tuple[int, float]]  # (step, score) after each update


def score(agent: Any, seed: int, sample: bool = False, episodes: int = 100) -> float:
    """The mean return. Each env plays one episode, so the mean is unbiased."""
    envs, state = common.Envs(common.RunArgs(ENV_ID, seed=seed + 1000), episodes), None
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions, state = agent.act(torch.as_tensor(envs.obs), state, sample)
        _, rewards, terminated, truncated = envs.step(actions.numpy())
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def train_until(
    done: Callable[[Scores], bool], seed: int, init_from: str | None = None, sample: bool = False
) -> tuple[Any, Scores]:
    """PPO with the task's preset, scored after every update."""
    agents: list[Any] = []
    scores = []

    def check(checkpoint: common.Checkpoint) -> None:
        agents[:] = [checkpoint.agent]
        scores.append((checkpoint.step, score(checkpoint.agent, seed, sample)))
        if done(scores):
            raise StopIteration

    with tempfile.TemporaryDirectory() as folder, after_each_round(check):
        settings: Any = {"seed": seed, "device": "cpu", "init_from": init_from, "run_dir": folder}
        with contextlib.suppress(StopIteration):
            ppo_lstm.train(ppo_lstm.Args(ENV_ID, **ppo_lstm.PRESETS[common.env_name(ENV_ID)] | settings))
    return agents[0], scores


def demonstrations() -> str:
    """50 episodes of sampled actions by PPO on seed 100, stopped at its first score from 225 to 325."""
    if not (path := RUNS / "half-trained.npz").exists():
        expert, _ = train_until(lambda scores: 225 <= scores[-1][1] <= 325, 100, sample=True)
        args = common.RunArgs(ENV_ID, seed=100, eval_episodes=50, eval_sample=True)
        steps: list[common.Step] = []
        common.evaluate(expert, common.make_env(args), args, steps.append)
        common.write_steps(str(path), steps, ENV_ID)
    return str(path)


def measure(seed: int) -> dict[str, Any]:
    def reached(scores: Scores) -> bool:
        return max(x for _, x in scores) >= GOAL

    record = provenance()
    with tempfile.TemporaryDirectory() as folder:
        settings: Any = {"seed": seed, "device": "cpu", "eval_episodes": 0, "run_dir": folder}
        clone, result = bc_lstm.train(bc_lstm.Args(ENV_ID, **settings, demos=demonstrations(), ent_coef=0))
        record |= {"expert_return": result["expert_return"], "clone": score(clone, seed)}
        _, record["tuned"] = train_until(lambda scores: len(scores) >= FIRST_UPDATES and reached(scores), seed, folder)
    return record | {"scratch": train_until(reached, seed)[1]}


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    for seed in seeds:
        if not (RESULTS / f"handover__{seed}.json").exists():
            save(f"handover__{seed}", measure(seed))


if __name__ == "__main__":
    tyro.cli(main)
