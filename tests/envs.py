"""Tiny envs whose right answers are known. Scripts reach them as --env-id tests.envs:NAME-v0."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

OBSERVATIONS = {
    "vector": Box(-1, 1, (3,)),
    "near_100": Box(99, 101, (3,)),
    "float64": Box(-1, 1, (2, 2), np.float64),
    "scalar": Box(-1, 1, ()),
    "bytes": Box(0, 255, (5,), np.uint8),
    "discrete": Discrete(4, start=2),
    "multi": MultiDiscrete([2, 3]),
    "text": Text(3, min_length=3),
    "nested": Dict({"b": Tuple([Discrete(3), MultiBinary(2)]), "a": Box(0, 9, (2,), np.int32)}),
    "channels_last": Box(0, 255, (9, 12, 3), np.uint8),
    "channels_first": Box(0, 255, (3, 9, 12), np.uint8),
    "grey": Box(0, 255, (5, 4), np.uint8),
    "float_image": Box(0, 1, (16, 16, 1)),
    "camera": Dict({"image": Box(0, 255, (16, 16, 1), np.uint8), "state": Box(-1, 1, (2,))}),
    "robot": Dict(
        angles=Box(-1, 1, (3,)),
        depth=Box(0, 5, (16, 18)),
        grip=Discrete(2),
        stack=Box(0, 255, (2, 16, 16, 3), np.uint8),
        wrist=Box(0, 255, (17, 33, 3), np.uint8),
    ),
    "wide": Box(0, 255, (40, 42), np.uint8),
    "sequence": Sequence(Discrete(2)),
}
ACTIONS = {
    "discrete": Discrete(3, start=-1),
    "multi": MultiDiscrete([[2, 4], [3, 1]], start=[[0, -2], [5, 0]]),
    "binary": MultiBinary([2, 2]),
    "box": Box(-1, 1, (2,)),
    "narrow": Box(-0.1, 0.1, (2,)),
    "lopsided": Box(np.float32([[-3, 10], [0, 2]]), np.float32([[7, 500], [1e-3, 2]])),
    "unbounded": Box(-np.inf, np.inf, (2,), np.float64),
    "half_bounded": Box(np.float32([5, -np.inf]), np.float32([np.inf, -2])),
    "scalar": Box(0, 1, ()),
    "integer": Box(-2, 5, (2,), np.int64),
    "nested": Tuple([Discrete(2), Box(0, 1)]),
}


class Toy(gym.Env):
    """Sees 0 and earns 1 for ever. Subclasses change `observe`, and `play` for (reward, terminated)."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, continuous=False):
        if continuous:
            self.action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert np.asarray(action) in self.action_space, action
        self.t += 1
        reward, terminated = self.play(action)
        return self.observe(), reward, terminated, False, {}

    def observe(self):
        return np.zeros(1, np.float32)

    def play(self, action):
        return 1.0, False


class Counter(Toy):
    """Sees the step number, always in the same array. Its rewards are arrays too."""

    def __init__(self, length=3, **kwargs):
        super().__init__(**kwargs)
        self.length, self.array = length, np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.t
        return self.array

    def play(self, action):
        return np.ones(1), self.t == self.length


class Spaces(Toy):
    """Random observations, rewards that depend on the action, and episodes of random length."""

    def __init__(self, obs="vector", actions="discrete"):
        self.observation_space, self.action_space = OBSERVATIONS[obs], ACTIONS[actions]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def play(self, action):
        return float(np.sum(action)), self.np_random.random() < 0.2


class Uneven(Toy):
    """An episode lasts 1 step or 40, with equal chance."""

    def play(self, action):
        return 1.0, self.t == 40 or self.t == 1 and self.np_random.random() < 0.5


class Masked(Toy):
    """Only some of four actions are legal, and the highest legal one earns 1."""

    observation_space = Dict({"action_mask": MultiBinary(4), "observation": Box(-1, 1, (2,))})
    action_space = Discrete(4)

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return {"action_mask": self.mask, "observation": self.np_random.uniform(-1, 1, 2).astype(np.float32)}

    def play(self, action):
        assert self.mask[action], "an illegal action"
        return float(not self.mask[action + 1 :].any()), False


class Match(Toy):
    """One step: the nearer the action is to the observation, the more it earns, up to 0."""

    action_space = Box(-2, 2, (1,))

    def observe(self):
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target

    def play(self, action):
        return -abs(action - self.target).item(), True


class Faulty(Toy):
    """Does something wrong at the given step after its last reset with a seed."""

    def __init__(self, fault, at):
        super().__init__(continuous=True)
        self.fault, self.at, self.age = fault, at, 0

    def reset(self, *, seed=None, options=None):
        self.age *= seed is None
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([np.nan if self.fault == "observation" and self.age == self.at else self.t])

    def play(self, action):
        self.age += 1
        fault = self.fault if self.age == self.at else ""
        if fault == "exception":
            raise ZeroDivisionError("the env's own")
        if fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        return np.inf if fault == "reward" else 1.0, self.t == 5


class SharedCanvas(Toy):
    """Every copy in a process draws on one canvas, as MiniWorld's do."""

    observation_space = Box(0, 255, (4, 4), np.uint8)
    canvas = np.zeros((4, 4), np.uint8)

    def observe(self):
        if self.t == 0:
            self.canvas[:] = self.np_random.integers(256, size=(4, 4))
        return self.canvas


class Rewarded(gym.RewardWrapper):
    """InvertedPendulum with its rewards replaced by noise of the given size."""

    def __init__(self, noise):
        super().__init__(gym.make("InvertedPendulum-v5").unwrapped)
        self.noise, self.rng = noise, np.random.default_rng(0)

    def reward(self, reward):
        return self.noise * self.rng.normal()


for env, limit in {Toy: 3, Masked: 2, Spaces: 7}.items():
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=limit)
for env in (Counter, Uneven, Match, Faulty, SharedCanvas):
    gym.register(f"{env.__name__}-v0", env)
gym.register("Rewarded-v0", lambda noise: Rewarded(noise), max_episode_steps=500)
gym.register("some/Endless-v0", Toy)
