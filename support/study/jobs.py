"""Doing many jobs, several at a time. One that fails does not stop the others."""

import contextlib
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import cores
from ..errors import InputError, require
from ..signals import exit_on_sigterm
from . import processes
from .commands import Words
from .planning import Runs
from .snapshot import Copy, Snapshot

_stopping = threading.Event()  # tells the threads that the sweep is ending


class Tally(contextlib.ExitStack):
    """Inside `with`, shows how many jobs have ended, and counts those that failed."""

    def __init__(self, total: int) -> None:
        super().__init__()
        self.bar = self.enter_context(tqdm(total=total, unit="run", disable=None))
        self.failed = 0

    @contextlib.contextmanager
    def outcome_of(self, name: str) -> Iterator[None]:
        """Report the job as finished, or as failed if the body of this `with` raises an error."""
        try:
            yield
            tqdm.write(f"{name} finished")
        except Exception as error:
            tqdm.write(f"{name} failed: {error}", file=sys.stderr)
            self.failed += 1
        self.bar.update()


def run_here(runs: Runs, snapshot: Snapshot, workers: int) -> int:
    """Do a sweep's runs here, with the snapshot's code but in the current folder. Returns how many failed."""
    with tempfile.TemporaryDirectory(prefix="plainrl-") as root:
        copy = Copy(snapshot.code, snapshot.layout, root)
        copy.link_the_rest(snapshot.data)
        jobs = {}
        for folder, words in runs.items():
            jobs[str(folder)] = partial(_finish_in_copy, copy, words, folder)
        return run_all(jobs, lambda name, value: None, workers, scheduler=None)


def _finish_in_copy(copy: Copy, words: Words, folder: Path) -> None:
    """The environment is read as the job starts, when it holds the run's part of the cores."""
    finish_run(copy.command(words), folder, env=copy.environment())


def finish_run(words: Words, folder: Path, **options: Any) -> None:
    """A job: run a command into this folder, or go on with the run that was stopped there. `options` go to Popen."""
    status = processes.run(words, folder, lambda: not _stopping.is_set(), **options)
    processes.require_result(folder, status)


def run_all(jobs: Mapping[str, Callable], keep: Callable, workers: int, scheduler: str | None) -> int:
    """Do each job in a thread or on Dask, and call `keep(name, its value)` here. Returns how many failed."""
    executor = _dask_executor(scheduler) if scheduler else _threads(workers)
    with exit_on_sigterm(), executor as pool, Tally(len(jobs)) as tally:
        names = {pool.submit(job): name for name, job in jobs.items()}
        for future in as_completed(names):
            name = names.pop(future)
            with tally.outcome_of(name):
                keep(name, future.result())
    return tally.failed


@contextlib.contextmanager
def _threads(workers: int) -> Iterator[Executor]:
    """Each thread only waits for a process. Leaving early stops the runs, and waits for them to save."""
    require(workers >= 1, f"--workers is {workers}; it must be 1 or more.")
    pool = ThreadPoolExecutor(workers)
    try:
        with cores.shared_among(workers):
            yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        _stopping.set()
        pool.shutdown()
        _stopping.clear()


@contextlib.contextmanager
def _dask_executor(scheduler: str) -> Iterator[Executor]:
    with connect(scheduler) as client:
        yield client.get_executor(pure=False)


def connect(scheduler: str) -> Any:
    """A Dask client of the scheduler at this address."""
    try:
        from distributed import Client

        return Client(scheduler)
    except (ImportError, OSError, ValueError) as error:
        advice = 'It needs pip install ".[cluster]" and a running Dask scheduler.'
        raise InputError(f"Cannot use --scheduler {scheduler}: {error}. {advice}") from None
