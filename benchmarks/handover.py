"""Does PPO keep a cloned recurrent policy's skill, and does the clone save it steps?

python -m benchmarks.handover
"""

import contextlib
import json
import shutil
from typing import Any
from unittest import mock

import numpy as np
import torch
import tyro

import common
from algos import bc_lstm, ppo_lstm
from benchmarks.sweep import RESULTS, RUNS, demonstrations, provenance

ENV_ID, GOAL, FIRST_UPDATES = "benchmarks.tasks:CartPoleNoVelocity-v1", 475, 20


def score(agent: Any, seed: int, episodes: int = 100) -> float:
    """The mean return of the most likely actions. Each env plays one episode, so the mean is unbiased."""
    envs, state = common.Envs(common.RunArgs(ENV_ID, seed=seed + 1000), episodes), None
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions, state = agent.act(torch.as_tensor(envs.obs), state)
        _, rewards, terminated, truncated = envs.step(actions.numpy())
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def scores_by_update(args: ppo_lstm.Args, at_least: int) -> list[tuple[int, float]]:
    """(step, score) after each of PPO's updates, until the goal has been reached."""
    scores, log = [], common.Run.log

    def log_and_score(run: common.Run, metrics: Any) -> None:
        log(run, metrics)
        scores.append((run.step, score(run.agent, args.seed)))
        if len(scores) >= at_least and max(x for _, x in scores) >= GOAL:
            raise StopIteration

    with mock.patch.object(common.Run, "log", log_and_score), contextlib.suppress(StopIteration):
        ppo_lstm.train(args)
    return scores


def measure(seed: int) -> dict[str, Any]:
    folder, record = RUNS / f"handover__{seed}", provenance()
    shutil.rmtree(folder, ignore_errors=True)
    shared: Any = {"env_id": ENV_ID, "seed": seed, "eval_episodes": 0, "device": "cpu"}
    demos = str(demonstrations("wobbly"))
    clone, result = bc_lstm.train(bc_lstm.Args(**shared, demos=demos, run_dir=f"{folder}/clone"))
    record |= {"expert_return": result["expert_return"], "clone": score(clone, seed)}
    tuned = ppo_lstm.Args(**shared, init_from=f"{folder}/clone", run_dir=f"{folder}/tuned")
    record["tuned"] = scores_by_update(tuned, FIRST_UPDATES)
    return record | {"scratch": scores_by_update(ppo_lstm.Args(**shared, run_dir=f"{folder}/scratch"), 1)}


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    for seed in seeds:
        if not (path := RESULTS / f"handover__{seed}.json").exists():
            path.write_text(json.dumps(measure(seed)) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
