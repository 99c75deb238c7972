"""Scripted experts for small tasks. Usage: python -m benchmarks.scripted NAME FILE.npz"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

EXPERTS: dict[str, tuple[str, Callable[[np.ndarray], int]]] = {
    "swing": ("MountainCar-v0", lambda obs: 2 * int(obs[1] >= 0)),  # pushes the way it is moving
    "fall": ("CartPole-v1", lambda obs: 0),  # always pushes left
    "balance": ("CartPole-v1", lambda obs: int(obs @ [0.1, 0.5, 10, 2] > 0)),  # a linear controller
}


def record(name: str, path: str | Path, episodes: int = 10) -> None:
    env_id, policy = EXPERTS[name]
    env, rows = gym.make(env_id), []
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = policy(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    columns: Any = dict(zip(("observations", "actions", "rewards", "terminations", "truncations"), zip(*rows)))
    np.savez(path, **columns)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2])
