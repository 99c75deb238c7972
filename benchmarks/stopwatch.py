"""The training time until a policy first scores a goal on Hopper. It needs only Gymnasium, so any peer can use it."""

import contextlib
import json
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

HOPPER = "Hopper-v4"
# With these, it is seals/Hopper-v1: a fall ends no episode, and the observation begins with the distance covered.
SEALS = '{"terminate_when_unhealthy": false, "exclude_current_positions_from_observation": false}'


class Stopwatch(contextlib.suppress):
    """Train inside `with`, and call `check` after each iteration. It ends the training at the goal or the limit."""

    def __init__(self, goal: float, limit: float, env_kwargs: str, env_id: str = HOPPER, every: int = 8192) -> None:
        super().__init__(StopIteration)
        with warnings.catch_warnings(action="ignore"):  # that v4 is out of date
            self.env = gym.make(env_id, **json.loads(env_kwargs))
        self.goal, self.limit, self.every = goal, limit, every
        self.result: dict[str, Any] = {"reached": False, "seconds": 0.0, "steps": 0, "best": -np.inf}
        self.started: float | None = None

    def play(self, act: Callable[[np.ndarray], Any], seed: int) -> float:
        obs, total, ended = self.env.reset(seed=10**6 + seed)[0], 0.0, False
        while not ended:
            obs, reward, terminated, truncated, _ = self.env.step(act(obs.astype(np.float32)))
            total, ended = total + float(reward), terminated or truncated
        return total

    def check(self, steps: int, act: Callable[[np.ndarray], Any]) -> None:
        """The clock starts at the first call, and stands still while the policy is scored."""
        if self.started is not None:
            self.result["seconds"] += time.perf_counter() - self.started
        if steps // self.every > self.result["steps"] // self.every:
            score = self.play(act, 0)
            if score >= self.goal:  # one episode is only a cheap screen: ten others decide
                score = float(np.mean([self.play(act, seed) for seed in range(1, 11)]))
            self.result |= {"reached": score >= self.goal, "best": max(self.result["best"], score)}
        self.result["steps"], self.started = steps, time.perf_counter()
        if self.result["reached"] or self.result["seconds"] > self.limit:
            raise StopIteration
