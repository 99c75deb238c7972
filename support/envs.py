"""Making an env from its flags, and playing copies of it side by side."""

import contextlib
import importlib.util
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from . import seeds, stepping
from .errors import InputError, check_finite, notice
from .flags import RunArgs
from .interference import copies_interfere
from .masks import MaskWatch
from .rounding import RoundingWatch
from .spaces import Edge, as_scalar


def make_env(args: RunArgs, spec: Any = None, **kwargs: Any) -> Edge:
    """The env that the flags name. A worker process is given its `spec`, since it may lack the registration."""
    if ":" in args.env_id:
        package = re.split("[.:]", args.env_id)[0]
        if not importlib.util.find_spec(package):
            sys.path.append(os.getcwd())
    try:
        kwargs = json.loads(args.env_kwargs) | kwargs | {"disable_env_checker": True}
        with _no_needless_warnings():
            env = gym.make(spec or _spec_of_a_class(args.env_id) or args.env_id, **kwargs)
    except (gym.error.Error, ImportError, TypeError, json.JSONDecodeError) as error:
        forms = "an ID, module:ID to import a module first, or module:Class"
        given = f"{args.env_id} ({forms}) with --env-kwargs {args.env_kwargs}"
        raise InputError(f"Cannot make {given} (JSON): {error}") from error
    return Edge(env, args.cnn)


def _spec_of_a_class(env_id: str) -> EnvSpec | None:
    """For module:Class, unless the user has registered an env of that name, which may add a time limit."""
    module, _, name = env_id.rpartition(":")
    found = getattr(importlib.import_module(module), name, None) if module else None
    if not (isinstance(found, type) and issubclass(found, gym.Env)):
        return None
    namesakes = [spec for spec in gym.registry.values() if spec.name == name]
    is_registered = any(not str(spec.entry_point).startswith("gymnasium.") for spec in namesakes)
    return None if is_registered else EnvSpec(name, entry_point=env_id)


@contextlib.contextmanager
def _no_needless_warnings() -> Iterator[None]:
    """The v4 envs are "out of date", but are the published ones. MuJoCo would warn of a model again for each copy."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), contextlib.ExitStack() as undo:
        mujoco = sys.modules.get("mujoco")  # which the first copy has imported
        if mujoco:
            undo.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda message: None)
        yield


def success_of(last_info: dict) -> bool | None:
    """Whether an episode that ended with this info succeeded, or None if it does not say."""
    for key in ("is_success", "success"):
        if key in last_info:
            return bool(as_scalar(last_info[key]))
    return None


class Episode(NamedTuple):
    """A finished episode of training."""

    total_reward: float
    length: int
    success: bool | None


class Envs(contextlib.ExitStack):
    """N copies of an env, closed at the end of `with`. `obs` [N, D] and `infos` are what to act on next."""

    def __init__(self, args: RunArgs, count: int) -> None:
        super().__init__()
        self.args = args
        self.edge = self.enter_context(make_env(args))  # it gives the spaces, and plays the evaluations
        _require_no_normaliser(self.edge)
        _print_images(self.edge)
        self.edge.rounding = RoundingWatch()
        self.edge.masks = MaskWatch(self.edge.env_action_space)
        self.obs_shape = self.edge.obs_shape
        self.actions = self.edge.policy_action_space
        self.action_repeat = self.edge.metadata.get("action_repeat", 1)  # env steps that one action takes
        self.copies, self.step_all = self._make_copies(1 if args.evaluate else count)
        self.reset()

    def _make_copies(self, count: int) -> stepping.Stepping:
        args = self.args
        if args.vector == "envpool":
            return stepping.in_envpool(args, self.edge, count)
        if args.vector == "sync":
            # With --eval-every, `edge` is needed while the others are in mid-episode, so it cannot be one of them.
            shared = [] if args.eval_every else [self.edge]
            others = [self.enter_context(make_env(args)) for _ in range(count - len(shared))]
            if not others or not copies_interfere(self.edge, others[0]):
                return stepping.in_this_process(shared + others, self)
            notice(f"copies of {args.env_id} disturb each other in one process, so each gets its own (--vector async).")
        return stepping.in_processes(partial(make_env, args), self.edge, count, self)

    def reset(self, step: int = 0) -> None:
        """Start new episodes, with seeds that depend on how far the run is."""
        count = len(self.copies)
        env_seeds = seeds.env_seeds(count, self.args.seed, seeds.TRAINING, step)
        starts = [env.reset(seed=seed) for env, seed in zip(self.copies, env_seeds)]
        first_obs, self.step_infos = zip(*starts)
        self.obs = np.array(first_obs)
        self.infos = list(self.step_infos)
        self.returns = np.zeros(count)  # of the running episodes
        self.lengths = np.zeros(count, int)
        self.episodes: list[Episode] = []  # the finished ones, until they are logged

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Take the policy's actions [N, A], and reset each env whose episode ends.

        Returns the observations that the actions led to (before any reset), rewards, terminated and truncated.
        """
        check_finite(self.args.env_id, observation=self.obs, action=actions)
        outcomes = self.step_all(self.edge.to_env(actions))
        *columns, self.step_infos = zip(*outcomes)
        next_obs, rewards, terminated, truncated = map(np.array, columns)
        check_finite(self.args.env_id, observation=next_obs, reward=rewards)
        self.obs = next_obs.copy()
        self.infos = list(self.step_infos)  # `step_infos` stay as they were before any reset
        self.returns += rewards
        self.lengths += 1
        for i in (terminated | truncated).nonzero()[0]:
            self._end_episode(int(i))
        return next_obs, rewards.astype(np.float32), terminated, truncated

    def _end_episode(self, i: int) -> None:
        self.episodes.append(Episode(self.returns[i], self.lengths[i], success_of(self.infos[i])))
        self.returns[i] = 0
        self.lengths[i] = 0
        self.obs[i], self.infos[i] = self.copies[i].reset()


def _require_no_normaliser(env: Edge) -> None:
    if env.has_wrapper_attr("return_rms"):
        raise InputError("Take NormalizeReward out of the env. It would change the scores that a run reports.")
    if env.has_wrapper_attr("obs_rms") and env.get_wrapper_attr("update_running_mean"):
        raise InputError("Take NormalizeObservation out of the env. We normalise already, and save the statistics.")


def _print_images(env: Edge) -> None:
    for keys, places in env.images.items():
        name = "/".join(map(str, ("observation", *keys)))
        print(f"Image for a CNN: {name}, as (C, H, W) = {places.shape}")
