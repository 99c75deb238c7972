"""Steps Gymnasium's own MuJoCo envs on several cores, with the same results as on one.

The copies are divided into groups. This process steps the first, and a forked helper process steps each of the others.
Threads would not do: a third of a step is Python, and waiting for the GIL costs more than a second thread gains.
No other env is forked. It might use torch, which can hang after a fork, or a global generator or a rendering context.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from typing import Any

import numpy as np

from . import cores
from .spaces import Edge

LEAST_GROUP = 4  # envs; with fewer, the messages cost about as much as a helper saves


def count_groups(copies: list[Edge]) -> int:
    """How many processes should step these copies, this one included."""
    if sys.platform != "linux" or not _is_gymnasiums_mujoco(copies[0].env):  # only Linux forks safely
        return 1
    return max(min(cores.available(), len(copies) // LEAST_GROUP), 1)


def _is_gymnasiums_mujoco(env: Any) -> bool:
    module = type(env).__module__
    if module == "gymnasium.wrappers.common":
        return _is_gymnasiums_mujoco(env.env)
    return module.startswith("gymnasium.envs.mujoco.") and env.render_mode is None


class Groups:
    """Divides the copies among `count` processes. `members` has each copy or its proxy. `opened` ends the helpers."""

    def __init__(self, copies: list[Edge], count: int, opened: contextlib.ExitStack) -> None:
        places = np.array_split(range(len(copies)), count)
        self.own, *others = [[copies[i] for i in group] for group in places]
        self.helpers = [_Helper(group, opened) for group in others]
        self.members: list[Any] = [*self.own]
        for helper in self.helpers:
            self.members += [_Member(helper, number) for number in range(helper.size)]

    def step(self, actions: np.ndarray) -> list:
        """What each copy's `step` gives."""
        start = len(self.own)
        for helper in self.helpers:
            helper.pipe.send((_step_group, actions[start : start + helper.size]))
            start += helper.size
        outcomes = [env.step(action) for env, action in zip(self.own, actions)]
        for helper in self.helpers:
            outcomes += zip(*helper.answer())
        return outcomes


class _Helper:
    """A process that has a group of copies. It is sent functions to call on them."""

    def __init__(self, group: list[Edge], opened: contextlib.ExitStack) -> None:
        self.size = len(group)
        self.pipe, far_end = multiprocessing.Pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads that it never uses
            self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()  # so that it sees the trainer's end close
                _serve(far_end, group)
            finally:
                os._exit(0)
        far_end.close()
        opened.callback(self._end)

    def answer(self) -> Any:
        """Wait for what the last function gave."""
        outcome = self.pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _end(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.pipe.close()


class _Member:
    """Stands for one of a helper's copies."""

    def __init__(self, helper: _Helper, number: int) -> None:
        self.helper = helper
        self.number = number

    def reset(self, seed: int | None = None) -> tuple:
        """As an env's."""
        self.helper.pipe.send((_reset_one, self.number, seed))
        return self.helper.answer()


def _serve(pipe: Any, group: list[Edge]) -> None:
    """A helper's life, which ends with the pipe. Signals are for the trainer, which saves first."""
    gc.freeze()  # the trainer's objects, such as tensors on a GPU, are not this process's to free
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    while True:
        function, *arguments = pipe.recv()
        try:
            outcome = function(group, *arguments)
        except Exception as error:
            error.add_note(f"In a helper process:\n{traceback.format_exc()}")
            outcome = error
        pipe.send(outcome)


def _reset_one(group: list[Edge], number: int, seed: int | None) -> tuple:
    return group[number].reset(seed=seed)


def _step_group(group: list[Edge], actions: np.ndarray) -> tuple:
    """The outcomes by column. Many small NumPy objects are slow to send, so they become one array and plain numbers."""
    obs, rewards, terminated, truncated, infos = zip(*[env.step(action) for env, action in zip(group, actions)])
    plain_infos = [{key: float(x) if isinstance(x, np.floating) else x for key, x in info.items()} for info in infos]
    return np.array(obs), rewards, terminated, truncated, plain_infos
