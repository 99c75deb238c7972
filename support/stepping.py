"""Ways to step copies of an env: in this process, in a process each, or in EnvPool.

Each way gives the copies, which Envs resets one by one, and a function that steps them all with their actions.
"""

import atexit
import contextlib
import importlib
import json
import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from . import cores, helpers
from .errors import InputError, require
from .flags import RunArgs
from .seeds import env_seeds
from .spaces import Edge

Stepping = tuple[list, Callable]  # the copies, and the function that steps them all

MOST_WORKERS = 1_000


# ---- In this process


def _step_in_turn(copies: list[Edge], actions: np.ndarray) -> list:
    return [env.step(action) for env, action in zip(copies, actions)]


def in_this_process(copies: list[Edge], opened: contextlib.ExitStack) -> Stepping:
    """One after another, or with helpers on the other cores where that changes no result. `opened` ends those."""
    count = helpers.count_groups(copies)
    if count == 1:
        return copies, partial(_step_in_turn, copies)
    groups = helpers.Groups(copies, count, opened)
    return groups.members, groups.step


# ---- A process for each env


def _sendable(info: dict) -> dict:
    """The info, less any value that cannot go to another process."""
    kept = {}
    for key, value in info.items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            kept[key] = value
    return kept


def _serve(pipe: Any, make_env: Any, spec: CloudpickleWrapper, uses_mujoco: bool) -> None:
    """A worker's life. Signals are for the trainer, which saves and then closes the pipe."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # so that Ctrl-C also spares a simulator that the env starts
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
            signal.signal(number, lambda *_: None)
    if uses_mujoco:  # the trainer has shown its warnings, and make_env keeps it quiet once it is imported
        importlib.import_module("mujoco")
    with contextlib.suppress(EOFError, ConnectionError), make_env.fn(spec.fn) as env:
        while True:
            method, arguments = pipe.recv()
            try:
                *outcome, info = getattr(env, method)(**arguments)
                pipe.send((*outcome, _sendable(info)))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                pipe.send(error)


class _Worker:
    """Stands for an env in another process."""

    def __init__(self, make_env: Callable, spec: Any) -> None:
        # A fork of torch's threads can hang, so a worker starts clean.
        context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(["torch", "torch.utils.tensorboard", "gymnasium"])
        self.pipe, far_end = context.Pipe()
        arguments = (far_end, CloudpickleWrapper(make_env), CloudpickleWrapper(spec), "mujoco" in sys.modules)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        far_end.close()

    def answer(self) -> tuple:
        """Wait for what the last command gave."""
        outcome = self.pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def reset(self, seed: int | None = None) -> tuple:
        """As an env's."""
        self.pipe.send(("reset", {"seed": seed}))
        return self.answer()


def _step_workers(workers: list[_Worker], actions: np.ndarray) -> list:
    for worker, action in zip(workers, actions):
        worker.pipe.send(("step", {"action": action}))
    return [worker.answer() for worker in workers]


def _end_workers(workers: list[_Worker]) -> None:
    """They have three seconds to close their envs."""
    for worker in workers:
        worker.pipe.close()
    deadline = time.monotonic() + 3
    while workers:
        worker = workers.pop()
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        with contextlib.suppress(OSError, AttributeError):  # and what it started; Windows has no groups
            os.killpg(worker.process.pid, signal.SIGKILL)


def in_processes(make_env: Callable, env: Any, count: int, opened: contextlib.ExitStack) -> Stepping:
    """A worker for each copy, which `opened` ends. Each calls `make_env` with the spec of `env`."""
    require(count <= MOST_WORKERS, f"--num-envs is {count}; with --vector async it must be at most {MOST_WORKERS:,}.")
    workers: list[_Worker] = []
    opened.callback(_end_workers, workers)
    spec = gym.registry.get(env.unwrapped.spec.id)  # module:Class has none
    for _ in range(count):
        workers.append(_Worker(make_env, spec))
    atexit.register(_end_workers, workers)  # they ignore the signal with which multiprocessing would end them
    return workers.copy(), partial(_step_workers, workers)


# ---- EnvPool


class _Pool:
    """EnvPool's own version of the env, stepped by C++ threads. It has no infos."""

    def __init__(self, args: RunArgs, env: Any, count: int) -> None:
        self.env_id = args.env_id
        self.limit = env.spec.max_episode_steps or math.inf  # kept here: EnvPool's would hide a last-step termination
        self.kwargs = json.loads(args.env_kwargs) | {"num_envs": count, "max_episode_steps": 2**31 - 1}
        self.kwargs.setdefault("num_threads", min(count, cores.available()))
        self.lengths = np.zeros(count)
        self.make(0)
        require(self.shape == env.obs_shape, f"EnvPool's {self.env_id} gives no such vectors.")

    def make(self, seed: int) -> None:
        """A pool takes its seeds only when it is made."""
        seeds = [x // 2 for x in env_seeds(len(self.lengths), seed)]  # of 31 bits
        try:
            with warnings.catch_warnings(action="ignore"):  # of the precision of its spaces
                import envpool

                if hasattr(envpool.make_spec(self.env_id).config, "post_constraint"):
                    self.kwargs["post_constraint"] = True  # or MuJoCo's contact forces read 0
                self.pool = envpool.make_gymnasium(self.env_id, seed=seeds, **self.kwargs)
                self.shape = self.pool.observation_space.shape
        except (ImportError, AssertionError, TypeError, KeyError) as error:
            raise InputError(f"--vector envpool (pip install envpool) cannot make {self.env_id}: {error}") from None

    def step(self, actions: np.ndarray) -> Any:
        """Step all of its envs."""
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        self.lengths += 1
        truncated = truncated | (self.lengths >= self.limit)
        infos: list[dict] = [{} for _ in actions]
        return zip(obs.astype(np.float32), rewards, terminated, truncated, infos)


class _PoolMember:
    """Stands for one of a pool's envs."""

    def __init__(self, pool: _Pool, number: int) -> None:
        self.pool = pool
        self.number = number

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict]:
        """As an env's. The first member's seed seeds them all."""
        if seed is not None and self.number == 0:
            self.pool.make(seed)
        self.pool.lengths[self.number] = 0
        obs, _ = self.pool.pool.reset(np.array([self.number]))
        return obs[0].astype(np.float32), {}


def in_envpool(args: RunArgs, env: Edge, count: int) -> Stepping:
    """EnvPool's version of the env, which must observe what Gymnasium's `env` does."""
    pool = _Pool(args, env, count)
    members = [_PoolMember(pool, number) for number in range(count)]
    return members, pool.step
