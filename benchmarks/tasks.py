"""Small, memory, pixel, Atari and dm_control tasks for the scripts. Use them as --env-id benchmarks.tasks:ID."""

import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import AtariPreprocessing, FlattenObservation, FrameStackObservation, TransformObservation


def import_extra(name: str, extra: str = "memory") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f'{error}. In the plainrl folder, run: pip install ".[{extra}]"') from None


def without_velocity(base: str, keep: list[int], **kwargs: Any) -> gym.Env:
    env = gym.make(base, **kwargs).unwrapped
    space: Any = env.observation_space
    return TransformObservation(env, lambda obs: obs[keep], Box(space.low[keep], space.high[keep]))


def popgym(base: str, **kwargs: Any) -> gym.Env:
    import_extra("popgym")
    return gym.make(base, **kwargs).unwrapped


def minigrid(base: str, **kwargs: Any) -> gym.Env:
    """The symbolic view without the mission's text. Its cells hold codes, not amounts, so they are one-hot."""
    import_extra("minigrid")
    env = gym.make(base, **kwargs).unwrapped
    env = import_extra("minigrid.wrappers").OneHotPartialObsWrapper(env)
    space: Any = env.observation_space
    return TransformObservation(env, lambda obs: obs["image"], Box(0, 1, space["image"].shape, np.uint8))


def point_maze(**kwargs: Any) -> gym.Env:
    """Gymnasium-Robotics' U-shaped maze, which ends with 1 at the goal. It shows position, goal, position, velocity."""
    import_extra("gymnasium_robotics", "benchmarks")
    return FlattenObservation(gym.make("PointMaze_UMaze-v3", continuing_task=False, **kwargs).unwrapped)


class PressFire(gym.Wrapper):
    """Presses FIRE at the start, and after a life is lost. Breakout, for one, waits for that for ever."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.fire = env.get_wrapper_attr("get_action_meanings")().index("FIRE")

    def reset(self, **kwargs: Any) -> Any:
        self.env.reset(**kwargs)
        obs, self.owed, _, _, info = self.env.step(self.fire)  # its points are paid with the next step's
        self.lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward, self.owed = float(reward) + float(self.owed), 0
        if info["lives"] < self.lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(self.fire)
            reward += float(more)
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info


def atari(game: str, screen_size: int = 84, repeat_action_probability: float = 0, **kwargs: Any) -> gym.Env:
    """A game as Mnih et al. 2015 show it: the last 4 grey pictures, one for every 4 frames, which is one step.

    An episode is a whole game, and the rewards are its points, unclipped, so that a return is the game's score.
    """
    import_extra("cv2", "atari")
    ale = import_extra("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # or it prints its name for every copy
    kwargs |= {"frameskip": 1, "obs_type": "grayscale", "repeat_action_probability": repeat_action_probability}
    env: Any = gym.make(f"ALE/{game}-v5", **kwargs).unwrapped
    actions = env.get_action_meanings()
    env = AtariPreprocessing(env, screen_size=screen_size)
    env = FrameStackObservation(PressFire(env) if "FIRE" in actions else env, 4)
    env.metadata = {**env.metadata, "render_fps": 15}  # the console shows 60 frames a second
    return env


class MiniWorld(gym.Wrapper):
    """A MiniWorld env that needs no screen and can share a process with others.

    MiniWorld keeps the walls in OpenGL display list 1, so all its envs in one process draw the walls of
    whichever was reset last. While this one is at work, that number is redirected to a list of its own.
    """

    numbers = itertools.count(1000)

    def __init__(self, base: str, **kwargs: Any) -> None:
        os.environ.setdefault("LP_NUM_THREADS", "0")  # threads only slow Mesa down on frames this small
        pyglet = import_extra("pyglet")
        pyglet.options["debug_gl"] = False
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            pyglet.options["headless"] = True
        self.module, self.number = import_extra("miniworld.miniworld"), next(self.numbers)
        with self.own_walls(), contextlib.redirect_stdout(None):  # it prints its frame buffer's settings
            super().__init__(gym.make(base, **{"window_width": 320, "window_height": 240, **kwargs}).unwrapped)

    @contextlib.contextmanager
    def own_walls(self) -> Iterator[None]:
        names = vars(self.module)
        calls = {name: names[name] for name in ("glNewList", "glCallList", "glDeleteLists")}
        names.update({name: lambda _, *rest, f=f: f(self.number, *rest) for name, f in calls.items()})
        try:
            yield
        finally:
            names.update(calls)

    def reset(self, **kwargs: Any) -> Any:
        with self.own_walls():
            return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        with self.own_walls():
            return self.env.step(action)

    def render(self) -> Any:
        with self.own_walls():
            return self.env.render()


class Control(gym.Wrapper):
    """A dm_control task in which each action is held for several steps. The scripts count them all."""

    def __init__(self, task: str, action_repeat: int = 2, **kwargs: Any) -> None:
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl" if kwargs.get("render_mode") else "disable")
        import_extra("dm_control", "control"), import_extra("shimmy", "control")
        super().__init__(gym.make(f"dm_control/{task}-v0", **kwargs).unwrapped)
        seconds = action_repeat * self.env.metadata["render_fps"] / 1000  # Shimmy's is really milliseconds a step
        self.metadata = {"action_repeat": action_repeat, "render_fps": 1 / seconds}

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.metadata["action_repeat"]):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class Recall(gym.Env):
    """One of four cues is shown at the first step. Naming it at the last step earns 1.

    Every episode has the same length, so staying alive earns nothing, and without memory the best score
    is 0.25. An observation is the cue (one-hot, then zeros) and the share of the episode that has passed.
    """

    observation_space = Box(0, 1, (5,))
    action_space = Discrete(4)

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(4), 0
        return np.eye(5, dtype=np.float32)[self.cue], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        over = self.t == self.length
        obs = np.array([0, 0, 0, 0, self.t / self.length], np.float32)
        return obs, float(over and action == self.cue), over, False, {}


class CashOut(gym.Env):
    """An action above 0 earns 4 and terminates. Any other earns 1 and goes on, which is worth 10 at γ = 0.9.

    A learner that takes the two-step time limit for an ending values going on below 4, and cashes out.
    """

    observation_space = Box(0, 1, (1,))

    def __init__(self, continuous: bool = False) -> None:
        self.action_space: gym.Space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(1, np.float32), 4.0 if action > 0 else 1.0, bool(action > 0), False, {}


class Dot(gym.Env):
    """Say which quarter of a noisy frame holds a bright dot. A right answer earns 1 and chance is 0.25."""

    action_space = Discrete(4)

    def __init__(self, size: int = 16) -> None:
        self.half, self.observation_space = size // 2, Box(0, 255, (size, size, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.frame = self.np_random.integers(0, 100, self.observation_space.shape, np.uint8)
        self.quarter = int(self.np_random.integers(4))
        y, x = self.half * np.array(divmod(self.quarter, 2)) + self.np_random.integers(self.half - 1, size=2)
        self.frame[y : y + 2, x : x + 2] = 255
        return self.frame, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.frame.copy(), float(action == self.quarter), True, False, {}


class Pillar(gym.Env):
    """A point with inertia must pass a pillar to reach a goal. Touching the goal ends with 1, and the pillar with -1.

    An observation is the point's position and velocity, and the goal's position. The pillar is at the origin.
    """

    observation_space = Box(-np.inf, np.inf, (6,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform((-1.1, -0.5), (-0.7, 0.5))
        self.goal = self.np_random.uniform((0.7, -0.5), (1.1, 0.5))
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity = 0.9 * self.velocity + 0.15 * action
        self.position = self.position + 0.1 * self.velocity
        crashed = bool(np.linalg.norm(self.position) < 0.3)
        arrived = bool(np.linalg.norm(self.position - self.goal) < 0.12)
        return self.observe(), float(arrived - crashed), arrived or crashed, False, {"is_success": arrived}

    def observe(self) -> np.ndarray:
        return np.concatenate([self.position, self.velocity, self.goal], dtype=np.float32)


class Dock(gym.Env):
    """A boat must touch the quay, at x = 1, slowly and at its berth, which ends with 1. Any other touch ends with -1.

    An observation is the boat's position and velocity, and the berth's y. That differs in each episode, so a
    discriminator can tell a few demonstrations from the policy's episodes by it.
    """

    observation_space = Box(-np.inf, np.inf, (5,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform((-1.1, -0.5), (-0.9, 0.5))
        self.velocity = np.zeros(2)
        self.berth = self.np_random.uniform(-0.5, 0.5)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity = 0.95 * self.velocity + 0.1 * action
        self.position = self.position + 0.1 * self.velocity
        x, y = self.position
        touched = bool(x >= 1)
        docked = touched and bool(abs(y - self.berth) < 0.08 and np.linalg.norm(self.velocity) < 0.25)
        return self.observe(), float(2 * docked - touched), touched, False, {"is_success": docked}

    def observe(self) -> np.ndarray:
        return np.array([*self.position, *self.velocity, self.berth], np.float32)


class Berth(gym.Env):
    """The tutorial's task: bring a boat to rest at a berth, soon. It shows berth, position and velocity."""

    observation_space = Box(-np.inf, np.inf, (6,))
    action_space = Box(-400, 400, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.berth = self.np_random.uniform(-5, 5, 2)
        self.position = self.np_random.uniform(-5, 5, 2)
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity += 0.2 * (action / 100 - 0.3 * self.velocity)
        self.position += 0.2 * self.velocity
        docked = bool(np.linalg.norm(self.berth - self.position) < 0.5 and np.linalg.norm(self.velocity) < 1)
        return self.observe(), -1.0, docked, False, {"is_success": docked}

    def observe(self) -> np.ndarray:
        return np.concatenate([self.berth, self.position, self.velocity], dtype=np.float32)


class Fetch(gym.Env):
    """Walk the blue square of a noisy frame to the green one, which ends with 1. The red one ends with -1.

    Each starts in a random cell of an 8 by 8 grid, the blue one in the two left columns and the green one in the
    two right ones. The actions are up, down, left and right.
    """

    observation_space = Box(0, 255, (16, 16, 3), np.uint8)
    action_space = Discrete(4)
    MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.walker = self.np_random.integers((0, 0), (8, 2))  # row and column
        self.pit = self.np_random.integers((0, 2), (8, 6))
        self.goal = self.np_random.integers((0, 6), (8, 8))
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.walker = (self.walker + self.MOVES[action]).clip(0, 7)
        fell = np.array_equal(self.walker, self.pit)
        arrived = np.array_equal(self.walker, self.goal)
        return self.observe(), float(arrived - fell), arrived or fell, False, {"is_success": arrived}

    def observe(self) -> np.ndarray:
        frame = self.np_random.integers(0, 30, (16, 16, 3), np.uint8)
        for colour, (row, column) in enumerate(2 * np.array([self.pit, self.goal, self.walker])):
            frame[row : row + 2, column : column + 2, colour] = 255
        return frame


class LatePay(gym.Env):
    """Nothing is paid until the last step, whose action 0 pays 1 and action 1 pays 2."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, length: int = 400) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        is_last = self.t == self.length
        return np.array([self.t == self.length - 1], np.float32), float((1 + action) * is_last), is_last, False, {}


class Detour(gym.Env):
    """A point must get round a disc to a goal behind it. Touching the goal ends with 1, and the disc with 0.

    An observation is the point's position, and an action its velocity. The disc is at the origin.
    """

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1, 1, (2,))
    RADIUS = 0.4
    GOAL = np.array([1.0, 0.0])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform((-1.1, -0.02), (-0.9, 0.02))
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = self.position + 0.05 * action
        crashed = bool(np.linalg.norm(self.position) < self.RADIUS)
        arrived = bool(np.linalg.norm(self.position - self.GOAL) < 0.1)
        return self.position.astype(np.float32), float(arrived), arrived or crashed, False, {"is_success": arrived}


class TMaze(gym.Env):
    """A cue at the first step says which way to turn, 15 to 24 cells on. The actions are on, back, left and right."""

    observation_space = Box(-1, 1, (3,))
    action_space = Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = 0
        self.junction = self.np_random.integers(15, 25)
        self.cue = self.np_random.choice([-1, 1])
        return np.array([self.cue, 0, 0], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.cell == self.junction and action >= 2:
            right = bool((action == 3) == (self.cue == 1))
            return np.zeros(3, np.float32), float(right), True, False, {"is_success": right}
        self.cell = int(np.clip(self.cell + (action == 0) - (action == 1), 0, self.junction))
        return np.array([0, self.cell < self.junction, self.cell == self.junction], np.float32), 0.0, False, False, {}


class Blink(gym.Env):
    """A point must park at a goal that it sees for three steps only. It never sees its velocity."""

    observation_space = Box(-np.inf, np.inf, (5,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.position = self.np_random.uniform(-1, 1, 2)
        self.goal = self.np_random.uniform(-1, 1, 2)
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        self.velocity = 0.8 * self.velocity + 0.04 * action
        self.position = self.position + self.velocity
        parked = bool(np.linalg.norm(self.position - self.goal) < 0.15 and np.linalg.norm(self.velocity) < 0.05)
        return self.observe(), -1.0, parked, False, {"is_success": parked}

    def observe(self) -> np.ndarray:
        shown = self.t < 3
        return np.array([*self.position, *(self.goal * shown), shown], np.float32)


class Reach(gym.Env):
    """Move a hand to a goal and stay there. Nothing terminates, and a good policy's actions are mostly tiny."""

    observation_space = Box(-np.inf, np.inf, (9,))
    action_space = Box(-1, 1, (3,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = np.zeros(3)
        self.velocity = np.zeros(3)
        self.goal = self.np_random.uniform(-0.15, 0.15, 3)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity = 0.2 * self.velocity + 0.027 * action
        self.position = (self.position + self.velocity).clip(-0.5, 0.5)
        there = bool(np.linalg.norm(self.position - self.goal) < 0.05)
        return self.observe(), there - 1.0, False, False, {"is_success": there}

    def observe(self) -> np.ndarray:
        return np.concatenate([self.position, self.velocity, self.goal], dtype=np.float32)


class Hover(gym.Env):
    """A planar quadrotor must reach the origin and hold it. A good policy spends most steps at rest.

    An observation is its position (x, z) and tilt, and their velocities. An action is the two rotors' thrusts.
    """

    observation_space = Box(-np.inf, np.inf, (6,))
    action_space = Box(0, 10, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 6) * [0.5, 0.5, 0.2, 0.2, 0.2, 0.2]
        return self.state.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        thrust = action.sum()
        tilt = self.state[2]
        acceleration = [-thrust * np.sin(tilt), thrust * np.cos(tilt) - 9.81, 4 * (action[1] - action[0])]
        self.state[3:] += 0.03 * np.array(acceleration)
        self.state[:3] += 0.03 * self.state[3:]
        lost = bool(abs(self.state[:3]).max() > 1.5)
        return self.state.astype(np.float32), float(np.exp(-2 * np.hypot(*self.state[:2]))), lost, False, {}


class Inventory(gym.Env):
    """Orders arrive after four steps, and about 5 items a step are wanted. Stock costs 1, and a lost sale 9.

    The bound on an order is generous, as a user who does not know the answer would set it. An observation is the
    stock on the shelf, and the three orders that are on their way.
    """

    observation_space = Box(0, np.inf, (4,))
    action_space = Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock = np.array([10, 5, 5, 5], np.float32)
        return self.stock, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        shelf, arriving, *on_the_way = self.stock
        demand = self.np_random.poisson(5)
        left = max(shelf - demand, 0)
        lost = max(demand - shelf, 0)
        self.stock = np.array([left + arriving, *on_the_way, action[0].round()], np.float32)
        return self.stock, -float(left + 9 * lost), False, False, {}


class Spike(gym.Wrapper):
    """CartPole with one wild reward or reading in a whole run, as when the physics blows up once."""

    steps = itertools.count()  # of all copies in this process

    def __init__(self, what: str = "reward") -> None:
        super().__init__(gym.make("CartPole-v1").unwrapped)
        self.what = what

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        if next(Spike.steps) != 5000:
            return obs, reward, *rest
        return (obs, -1e6, *rest) if self.what == "reward" else (np.full_like(obs, 1e6), reward, *rest)


class Camera(gym.Env):
    """Walk to a red square on a noisy floor. The walker is a green square, but as a Dict it is only in the vector.

    The `form` is dict, bytes, float, or stacked, which shows the last two frames of bytes.
    """

    action_space = Discrete(4)
    MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self, form: str = "dict") -> None:
        self.form = form
        picture = Box(0, 255, (32, 32, 3), np.uint8)
        both = gym.spaces.Dict(image=picture, state=Box(-1, 1, (2,)))
        self.observation_space: Any = {"bytes": picture, "float": Box(0, 1, (32, 32, 3)), "dict": both}[form]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.walker = self.np_random.integers(2, 30, 2)
        self.goal = self.np_random.integers(2, 30, 2)
        self.floor = self.np_random.integers(0, 60, (32, 32, 3), np.uint8)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before = abs(self.walker - self.goal).sum()
        self.walker = np.clip(self.walker + 2 * self.MOVES[action], 2, 29)
        apart = abs(self.walker - self.goal)
        there = bool(apart.max() <= 2)
        return self.observe(), float(0.05 * (before - apart.sum()) - 0.02 + there), there, False, {"is_success": there}

    def observe(self) -> Any:
        picture = self.floor.copy()
        for colour, (row, column) in enumerate([self.goal] if self.form == "dict" else [self.goal, self.walker]):
            picture[row - 2 : row + 2, column - 2 : column + 2, colour] = 255
        if self.form == "dict":
            return {"image": picture, "state": (self.walker / 16 - 1).astype(np.float32)}
        return (picture / 255).astype(np.float32) if self.form == "float" else picture


def camera(form: str = "dict") -> gym.Env:
    return FrameStackObservation(Camera("bytes"), 2) if form == "stacked" else Camera(form)


class BestReward(gym.Wrapper):
    """gym-pusht's Push-T, in which an episode's return is its highest reward, as Chi et al. 2023 score it."""

    def __init__(self, **kwargs: Any) -> None:
        try:
            importlib.import_module("gym_pusht")
        except ModuleNotFoundError as error:  # its own requirements clash with our pygame-ce and headless OpenCV
            raise ImportError(f'{error}. Run: pip install ".[pusht]" && pip install --no-deps gym-pusht') from None
        super().__init__(gym.make("gym_pusht/PushT-v0", **kwargs).unwrapped)

    def reset(self, **kwargs: Any) -> Any:
        self.best = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        gain = max(float(reward) - self.best, 0)
        self.best += gain
        return obs, gain, terminated, truncated, info


def register(name: str, make: Any, limit: int | None = None, **kwargs: Any) -> None:
    gym.register(name, lambda **given: make(**given), max_episode_steps=limit, kwargs=kwargs)


register("Atari-v0", atari, 27_000, game="Pong")  # 108,000 frames, or half an hour of play
register("Berth-v0", Berth, 60)
register("Blink-v0", Blink, 60)
register("Camera-v0", camera, 30)
register("CashOut-v0", CashOut, 2)
register("Detour-v0", Detour, 100)
register("Dock-v0", Dock, 100)
register("Dot-v0", Dot)
register("Fetch-v0", Fetch, 40)
register("Hover-v0", Hover, 400)
register("Inventory-v0", Inventory, 100)
register("LatePay-v0", LatePay)
register("Pillar-v0", Pillar, 100)
register("PointMaze-v0", point_maze, 300)
register("PushT-v0", BestReward, 300)
register("Reach-v0", Reach, 50)
register("Recall-v0", Recall)
register("Spike-v0", Spike, 500)
register("TMaze-v0", TMaze, 50)
register("FrozenLakeNoSlip-v1", lambda: gym.make("FrozenLake-v1", is_slippery=False).unwrapped, 100)
register("CartPoleNoVelocity-v1", without_velocity, 500, base="CartPole-v1", keep=[0, 2])
register("PendulumNoVelocity-v1", without_velocity, 200, base="Pendulum-v1", keep=[0, 1])
register("BlindLander-v0", without_velocity, 1000, base="LunarLanderContinuous-v3", keep=[0, 1, 4, 6, 7])
register("RepeatPreviousEasy-v0", popgym, base="popgym-RepeatPreviousEasy-v0")
register("PositionOnlyCartPoleEasy-v0", popgym, base="popgym-PositionOnlyCartPoleEasy-v0")
register("MemoryS9-v0", minigrid, base="MiniGrid-MemoryS9-v0", agent_view_size=3)
register("MazeS2-v0", MiniWorld, base="MiniWorld-MazeS2-v0", obs_width=32, obs_height=24)
for task in ("cartpole-swingup", "pendulum-swingup", "reacher-easy", "cheetah-run", "walker-walk", "dog-run"):
    register(f"{task}-v0", Control, task=task)
