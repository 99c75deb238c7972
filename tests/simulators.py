"""Tiny envs with the habits of real simulators. Scripts reach them as --env-id tests.simulators:NAME-v0."""

import json
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box

from tests.envs import Match, Toy


def simulator(env, **kwargs):
    return {"env_id": f"tests.simulators:{env}-v0", "env_kwargs": json.dumps(kwargs)}


class SignedSeeds(Toy):
    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= 2**31:
            raise OverflowError("the seed must fit in a C int")
        return super().reset(seed=seed)


class ReadsOptions(Toy):
    def reset(self, *, seed=None, options=None):
        self.start = 0 if options is None else options["start"]
        return super().reset(seed=seed)


class OneWorld(CartPoleEnv):
    """All copies in a process push the same cart."""

    world = {}
    state = property(lambda self: self.world.get("state"), lambda self, state: self.world.update(state=state))


class SlowToSeed(Toy):
    """Counts its resets with a seed, each of which makes an emulator load its game again."""

    observation_space = Box(0, 255, (4, 4), np.uint8)
    loads = 0

    def reset(self, *, seed=None, options=None):
        SlowToSeed.loads += seed is not None
        return super().reset(seed=seed)

    def observe(self):
        return np.full((4, 4), self.t, np.uint8)


class BadClose(Toy):
    def __init__(self, hangs=False):
        self.hangs = hangs

    def close(self):
        if self.hangs:
            Path("closing").touch()
            time.sleep(600)
        raise OSError("the simulator has gone")


class Licensed(Toy):
    """Keeps a list of the copies that are open. It can fail after training, or allow only so many copies."""

    in_use = []

    def __init__(self, fails_after=None, licences=99):
        super().__init__(continuous=True)
        assert len(self.in_use) < licences, "no licence is left"
        self.in_use.append(self)
        self.fails_after = fails_after

    def play(self, action):
        if self.fails_after and Path(self.fails_after).exists():
            raise ZeroDivisionError("the env's own")
        return 1.0, False

    def close(self):
        if self in self.in_use:
            self.in_use.remove(self)


class Grows(Toy):
    def observe(self):
        return np.zeros(1 + (self.t >= 3), np.float32)


class Scaled(Match):
    """Match in other units, with any further readings that hold one value."""

    def __init__(self, size=1.0, reward=1.0, steady=()):
        self.size, self.reward, self.steady = size, reward, steady
        self.observation_space = Box(-np.inf, np.inf, (1 + len(steady),))

    def observe(self):
        return np.float32([*super().observe() * self.size, *self.steady])

    def play(self, action):
        return super().play(action)[0] * self.reward, True


class Hangs(Toy):
    """Stops answering once the run has a checkpoint."""

    def play(self, action):
        if Path("run/checkpoint.pt").exists():
            Path(f"hanging-{os.getpid()}").touch()
            time.sleep(600)
        return 1.0, False


class Goal(Toy):
    """Episodes of 3 steps, of which every fourth is a success. Its info tells the step, in the same dictionary."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else seed % 4
        self.info = {"t": 0, "unpicklable": lambda: None}
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        obs, *_ = super().step(action)
        self.info |= {"t": self.t, "is_success": np.float32(self.t == 3 and self.episode % 4 == 0)}
        return obs, float(self.info["is_success"]), self.t == 3, False, self.info


class Painter(Toy):
    """Large frames. Drawing them fails once a named file exists."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, render_mode=None, fails_after=None):
        self.render_mode, self.fails_after = render_mode, fails_after

    def render(self):
        if self.fails_after and Path(self.fails_after).exists() and self.t:
            raise MemoryError
        return np.full((100, 100, 3), self.t * 20, np.uint8)


for env in (SignedSeeds, ReadsOptions, SlowToSeed, BadClose, Licensed, Grows, Scaled, Hangs, Goal, Painter):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=10)
gym.register("OneWorld-v0", OneWorld, max_episode_steps=500)
