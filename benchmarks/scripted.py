"""Scripted experts for small tasks. Usage: python -m benchmarks.scripted NAME FILE.npz"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plainrl import common, support

TASK = "benchmarks.tasks:"


def steer(obs: np.ndarray) -> np.ndarray:
    """Pillar: head for a point beside the pillar, on the nearer side, and then for the goal."""
    position, velocity, target = obs.reshape(3, 2)
    if position[0] < -0.1:
        target = np.array([0.1, 0.6 * np.sign(position[1] + 0.5 * velocity[1])])
    wanted = 0.6 * (target - position) / np.linalg.norm(target - position)
    return np.clip(3 * (wanted - velocity), -1, 1).astype(np.float32)


def moor(obs: np.ndarray) -> np.ndarray:
    """Dock: line up with the berth, and slow down as the quay comes near."""
    x, y, *velocity, berth = obs
    wanted = np.array([min(0.8, 1.15 - x), 1.5 * (berth - y)])
    return np.clip(3 * (wanted - velocity), -1, 1).astype(np.float32)


def berth(obs: np.ndarray) -> np.ndarray:
    """Berth: the tutorial's careful controller."""
    goal, position, velocity = obs.reshape(3, 2)
    return np.clip(60 * (goal - position) - 150 * velocity, -400, 400)


def fetch(frame: np.ndarray) -> int:
    """Fetch: go right to the goal's column, stepping round the pit, and then up or down."""
    pit, goal, walker = (np.argwhere(frame[::2, ::2, colour] == 255)[0] for colour in range(3))
    if walker[1] == goal[1]:
        return int(goal[0] > walker[0])
    if np.array_equal(walker + (0, 1), pit):
        return int(walker[0] < 4)  # towards the middle
    return 3


def approach(obs: dict[str, np.ndarray]) -> int:
    """Camera, as a Dict: step towards the red square, along the axis on which it is further away."""
    offset = np.argwhere(obs["image"][..., 0] == 255).min(0) + 2 - 16 * (obs["state"] + 1)
    axis = int(abs(offset[1]) > abs(offset[0]))
    return 2 * axis + int(offset[axis] < 0)


def roll(obs: np.ndarray) -> np.ndarray:
    """PointMaze: head for the next cell along the U, and in the goal's cell for the goal."""
    _, goal, position, velocity = obs.reshape(4, 2)
    cells = np.array([(-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])
    here, there = (np.linalg.norm(cells - point, axis=1).argmin() for point in (position, goal))
    target = goal if here == there else cells[here + np.sign(there - here)]
    return np.clip(3 * (target - position) - velocity, -1, 1).astype(np.float32)


def land(obs: np.ndarray) -> int:
    """LunarLander: Gymnasium's own pilot. It needs the box2d package."""
    from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic

    return heuristic(LunarLander(), obs)


def reach(obs: np.ndarray) -> np.ndarray:
    """Reach: push in proportion to the distance that is left."""
    return np.clip(6 * (obs[6:] - obs[:3]), -1, 1)


def hover(obs: np.ndarray) -> np.ndarray:
    """Hover: hold the height by the total thrust, and tilt towards the origin by the difference."""
    x, z, tilt, x_velocity, z_velocity, spin = obs
    wanted_tilt = np.clip(0.4 * x + 0.35 * x_velocity, -0.5, 0.5)
    thrust = 9.81 - 6 * z - 4 * z_velocity
    torque = 15 * (wanted_tilt - tilt) - 3 * spin
    return np.array([thrust - torque, thrust + torque], np.float32).clip(0, 20) / 2


class Balancer:
    """CartPoleNoVelocity: a linear controller, which takes the velocities from the change since the last step."""

    def reset(self) -> None:
        self.last: np.ndarray | None = None

    def __call__(self, obs: np.ndarray) -> int:
        velocity = 0 * obs if self.last is None else (obs - self.last) / 0.02
        self.last = obs.copy()
        return int(obs @ [0.1, 10] + velocity @ [0.5, 2] > 0)


class BlindPilot:
    """BlindLander: Gymnasium's own pilot, given the change since the last step as velocities."""

    def reset(self) -> None:
        self.last: np.ndarray | None = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic

        pose, legs = obs[:3], obs[3:]
        change = np.zeros(3) if self.last is None else pose - self.last
        self.last = pose.copy()
        x, y, angle = pose
        x_velocity, y_velocity, spin = change * (100, 400 / 9, 20)  # in the units of the env's own readings
        state = [x, y, x_velocity, y_velocity, angle, spin, *legs]
        return heuristic(LunarLander(continuous=True), state).astype(np.float32)


class Detourer:
    """Detour: head for the disc, swerve round it late, on a side that a coin picks, and come back to the middle."""

    def reset(self) -> None:
        self.side = np.random.choice([-1, 1])

    def __call__(self, position: np.ndarray) -> np.ndarray:
        x, y = position
        if x < -0.66:
            return np.array([1, 0], np.float32)
        wanted = 0.55 * self.side if x < 0.25 else 0
        return np.array([1, np.clip(10 * (wanted - y), -1, 1)], np.float32)


class Turner:
    """TMaze: walk to the junction, and turn the way that the cue said."""

    def __call__(self, obs: np.ndarray) -> int:
        if obs[0]:
            self.turn = 3 if obs[0] > 0 else 2
        return self.turn if obs[2] else 0


class Parker:
    """Blink: steer to the remembered goal, and brake by the change of position."""

    def reset(self) -> None:
        self.last: np.ndarray | None = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        if obs[4]:
            self.goal = obs[2:4].copy()
        velocity = 0 if self.last is None else obs[:2] - self.last
        self.last = obs[:2].copy()
        return np.clip(self.goal - obs[:2] - 4 * velocity, -1, 1)


EXPERTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "swing": ("MountainCar-v0", lambda obs: 2 * int(obs[1] >= 0)),  # pushes the way it is moving
    "fall": ("CartPole-v1", lambda obs: 0),  # always pushes left
    "balance": ("CartPole-v1", lambda obs: int(obs @ [0.1, 0.5, 10, 2] > 0)),  # a linear controller
    "steer": (f"{TASK}Pillar-v0", steer),
    "moor": (f"{TASK}Dock-v0", moor),
    "skate": (f"{TASK}FrozenLakeNoSlip-v1", lambda cell: {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}[cell]),
    "roll": (f"{TASK}PointMaze-v0", roll),
    "land": ("LunarLander-v3", land),
    "fetch": (f"{TASK}Fetch-v0", fetch),
    "approach": (f"{TASK}Camera-v0", approach),
    "reach": (f"{TASK}Reach-v0", reach),
    "hover": (f"{TASK}Hover-v0", hover),
    "pump": ("Acrobot-v1", lambda obs: 2 * int(obs[5] >= 0)),  # pushes the way its second joint turns
    "steady": (f"{TASK}CartPoleNoVelocity-v1", Balancer()),
    "detour": (f"{TASK}Detour-v0", Detourer()),
    "turn": (f"{TASK}TMaze-v0", Turner()),
    "rock": ("MountainCarContinuous-v0", lambda obs: np.where(obs[1:] >= 0, 1.0, -1.0)),  # as "swing" does
    "skirt": ("CliffWalking-v1", lambda cell: {36: 0, 35: 2}.get(cell, 1)),  # walks along the cliff's edge
    "park": (f"{TASK}Blink-v0", Parker()),
    "berth": (f"{TASK}Berth-v0", berth),
    "pilot": (f"{TASK}BlindLander-v0", BlindPilot()),
}
EPISODES = {"steer": 25, "roll": 25, "fetch": 100, "detour": 50, "turn": 20, "park": 50}  # the others play 10
EPISODES |= {"approach": 1000, "reach": 50, "berth": 3}


def record(name: str, path: str | Path, episodes: int | None = None) -> None:
    env_id, policy = EXPERTS[name]
    seeds = range(episodes or EPISODES.get(name, 10))
    with support.seeds.borrow_rng(), common.make_env(common.RunArgs(env_id)) as env:
        np.random.seed(0)  # for an expert that tosses a coin
        steps = [step for seed in seeds for step in common.play_episode(policy, env, seed, 10_000)]
    common.write_steps(str(path), steps, env_id)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2])
