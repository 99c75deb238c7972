"""Other ways to step envs than one after another: with a second thread, in a process each, or in EnvPool.

common.Envs resets each of its `copies` by itself, and steps them all by `map(step, copies, actions)`. Each way here
is another `map`, with copies to match.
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
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from . import notice, require

MOST_WORKERS = 1_000


# ---- A second thread


def _safe_in_a_thread(env: Any) -> bool:
    """Whether this is one of Gymnasium's own MuJoCo envs. Other code may share a generator or a canvas among copies."""
    module = type(env).__module__
    if module == "gymnasium.wrappers.common":
        return _safe_in_a_thread(env.env)
    return module.startswith("gymnasium.envs.mujoco.") and env.render_mode is None


class _QuickerMap:
    """MuJoCo frees the GIL while it simulates, so a second thread can step half of the envs, with the same results.

    That loses time on a busy machine, or with a very quick simulator, so both ways are timed and the quicker is taken.
    """

    def __init__(self, helper: ThreadPoolExecutor) -> None:
        self.helper = helper
        self.seconds = {1: 0.0, 2: 0.0}  # that a step has lately taken, by the number of threads
        self.calls = 0

    def __call__(self, step: Callable, copies: list, actions: np.ndarray) -> list:
        self.calls += 1
        quicker, slower = sorted(self.seconds, key=self.seconds.__getitem__)
        threads = slower if self.calls % 50 == 0 else quicker  # the machine's load may have changed
        start = time.perf_counter()
        if threads == 1:
            results = list(map(step, copies, actions))
        else:
            middle = (len(copies) + 1) // 2
            second_half = self.helper.submit(lambda: list(map(step, copies[middle:], actions[middle:])))
            results = list(map(step, copies[:middle], actions)) + second_half.result()
        self.seconds[threads] += 0.1 * (time.perf_counter() - start - self.seconds[threads])
        return results


def _in_threads(env: gym.Env, count: int, opened: contextlib.ExitStack) -> Callable:
    """The quickest `map` for `count` copies of this env in one process."""
    if count > 1 and _safe_in_a_thread(env):
        return _QuickerMap(opened.enter_context(ThreadPoolExecutor(1)))
    return map


# ---- A process for each env


def _sendable(info: dict) -> dict:
    """The info, less any value that cannot go to another process."""
    kept = {}
    for key, value in info.items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            kept[key] = value
    return kept


def _serve(pipe: Any, make_env: Any, spec: CloudpickleWrapper) -> None:
    """A worker's life. Signals are for the trainer, which saves and then closes the pipe."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # so that Ctrl-C also spares a simulator that the env starts
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
            signal.signal(number, lambda *_: None)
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
        arguments = (far_end, CloudpickleWrapper(make_env), CloudpickleWrapper(spec))
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        far_end.close()

    def answer(self) -> tuple:
        outcome = self.pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def reset(self, seed: int | None = None) -> tuple:
        self.pipe.send(("reset", {"seed": seed}))
        return self.answer()


def _step_workers(_: Callable, workers: list[_Worker], actions: np.ndarray) -> list:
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


def _in_processes(make_env: Callable, env: Any, count: int, opened: contextlib.ExitStack) -> tuple[list, Callable]:
    """`make_env` is given the env's spec, since a worker may lack its registration."""
    require(count <= MOST_WORKERS, f"--num-envs is {count}; with --vector async it must be at most {MOST_WORKERS:,}.")
    workers: list[_Worker] = []
    opened.callback(_end_workers, workers)
    for _ in range(count):
        workers.append(_Worker(make_env, gym.spec(env.unwrapped.spec.id)))
    atexit.register(_end_workers, workers)  # they ignore the signal with which multiprocessing would end them
    return workers.copy(), _step_workers


# ---- EnvPool


class _Pool:
    """EnvPool's own version of the env, stepped by C++ threads. It has no infos."""

    def __init__(self, env_id: str, kwargs: dict, env: Any, count: int) -> None:
        self.env_id = env_id
        self.env = env
        self.limit = env.spec.max_episode_steps or math.inf  # kept here: EnvPool's would hide a last-step termination
        self.kwargs = kwargs | {"num_envs": count, "max_episode_steps": 2**31 - 1}
        self.lengths = np.zeros(count)
        self.make(0)

    def make(self, seed: int) -> None:
        """A pool takes its seeds, of 31 bits, only when it is made."""
        seeds = (np.random.SeedSequence(seed).generate_state(len(self.lengths)) // 2).tolist()
        try:
            with warnings.catch_warnings(action="ignore"):  # of the precision of its spaces
                envpool = importlib.import_module("envpool")
                if hasattr(envpool.make_spec(self.env_id).config, "post_constraint"):
                    self.kwargs["post_constraint"] = True  # or MuJoCo's contact forces read 0
                self.pool = envpool.make_gymnasium(self.env_id, seed=seeds, **self.kwargs)
                shape = self.pool.observation_space.shape
        except (ImportError, AssertionError, TypeError, KeyError) as error:
            raise ValueError(f"--vector envpool (pip install envpool) cannot make {self.env_id}: {error}") from None
        require(
            shape == self.env.obs_shape[:1] == self.env.obs_shape, f"EnvPool's {self.env_id} gives no such vectors."
        )

    def step(self, _: Callable, copies: list, actions: np.ndarray) -> Any:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        self.lengths += 1
        truncated = truncated | (self.lengths >= self.limit)
        return zip(obs.astype(np.float32), rewards, terminated, truncated, [{} for _ in copies])


class _PoolMember:
    """Stands for one of a pool's envs. The first one's seed seeds them all."""

    def __init__(self, pool: _Pool, number: int) -> None:
        self.pool = pool
        self.number = number

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict]:
        if seed is not None and self.number == 0:
            self.pool.make(seed)
        self.pool.lengths[self.number] = 0
        obs, _ = self.pool.pool.reset(np.array([self.number]))
        return obs[0].astype(np.float32), {}


def arrange(vector: str, count: int, make_env: Callable, envs: Any) -> tuple[list, Callable]:
    """The copies and the `map` for this kind of vector env. `envs` has the flags and the first env, and closes all."""
    if vector == "envpool":
        pool = _Pool(envs.args.env_id, json.loads(envs.args.env_kwargs), envs.edge, count)
        return [_PoolMember(pool, number) for number in range(count)], pool.step
    if vector == "sync":
        return envs.copies, _in_threads(envs.edge.env, count, envs)
    if envs.args.vector != vector:
        notice(
            f"copies of {envs.args.env_id} disturb each other in one process, so each gets its own (--vector async)."
        )
    return _in_processes(make_env, envs.edge, count, envs)
