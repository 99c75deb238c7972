"""Run any commands over seeds, on this machine's cores or on a Dask cluster. Run again, it finishes what is missing.

python tools/sweep.py --seeds 1 2 3 --workers 2 --output runs/study "algos/ppo.py --env-id ID" "mine.py --env-id ID"
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import tyro

if not __package__:  # run as a file; in a checkout, plainrl is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from plainrl import common, support

study = support.study


def sweep(
    commands: list[str],
    /,
    seeds: tuple[int, ...] = (1, 2, 3),
    output: str = "runs/sweep",
    workers: int = 1,
    scheduler: str | None = None,
    send: tuple[str, ...] = (),
) -> None:
    """Run each command with each seed, unless that run has finished and is still current. One that was stopped goes on.

    A cluster's workers are sent the scripts, the local modules that they import, and any file that a command names by
    a relative path, up to 1 GB a run. They must be able to read any absolute path, such as that of demonstrations
    inherited by --init-from. If you use an installed plainrl, install it there too. Checkpoints, curves and recordings
    come back as they are made. A lost run goes on from its last checkpoint, and fails if it loses three workers with
    no checkpoint between.

    Args:
        commands: each a script and its flags, in quotes. {seed} in a flag stands for the seed
        seeds: given to each command as --seed
        output: the folder that gets a folder for each run
        workers: runs at a time on this machine; give each a core
        scheduler: the address of a Dask scheduler, whose workers then do the runs
        send: further files or folders that those workers need, such as an env's model
    """
    common.require(commands and seeds, "Give at least one command, in quotes, and one seed.")
    if scheduler:
        common.require(workers == 1, "--workers is for this machine. With --scheduler, drop it: all its workers run.")
    for path in send:
        common.require(Path(path).exists(), f"--send names something that is not there: {path}")
    parsed = [study.commands.read(command) for command in commands]
    snapshot = study.snapshot.take(parsed, send)

    if scheduler:
        with study.cluster.Cluster(scheduler, snapshot) as cluster:
            due = _due_runs(parsed, seeds, output, cluster.digest_of)
            failed = cluster.run_all(due)
    else:
        due = _due_runs(parsed, seeds, output, support.sources.digest_of_path)
        failed = study.jobs.run_here(due, snapshot, workers)
    if failed:
        raise common.TrainingError(f"{failed} of {len(due)} runs failed. Each one's folder has its output.txt.")


def _due_runs(
    commands: list[list[str]], seeds: tuple[int, ...], output: str, digest_of: Callable
) -> dict[Path, list[str]]:
    """By its folder, the command of each run that is still to do."""
    digest_of = functools.cache(digest_of)  # most runs have read the same files
    runs = study.planning.plan(commands, seeds, Path(output).expanduser(), digest_of)
    due = {folder: words for folder, words in runs.items() if not study.planning.is_finished(folder)}
    print(f"{len(due)} of {len(runs)} runs are still to do, in {output}")
    return due


def main() -> None:
    """The command."""
    with common.report_errors():
        tyro.cli(sweep)


if __name__ == "__main__":
    main()
