"""Compare a script with a variant of it, over its family's tasks.

python -m benchmarks.scoreboard ppo --flags="--gae-lambda 0.9" --workers 2
python -m benchmarks.scoreboard ppo --diff idea.diff --confirm lander
python -m benchmarks.scoreboard ppo_lstm --parent --only visible
"""

from collections.abc import Sequence
from pathlib import Path

import tyro

from benchmarks.scoreboard.comparison import TUNING_SEEDS, compare
from benchmarks.scoreboard.departures import DEPARTURES, Departure
from benchmarks.scoreboard.families import FAMILIES, Task
from benchmarks.scoreboard.runs import Variant, snapshot
from benchmarks.scoreboard.tables import task_table
from plainrl import common


def tasks_of(script: str, unseen: bool) -> Sequence[Task]:
    """Those of the script's family."""
    families = {name: family for family in FAMILIES.values() for name in family.scripts}
    common.require(script in families, f"{script} has no family of tasks. These scripts do: {', '.join(families)}.")
    return families[script].unseen if unseen else families[script].tasks


def choose(tasks: Sequence[Task], words: Sequence[str]) -> list[Task]:
    """The tasks that any of these words names, by name or by kind."""
    known = {word for task in tasks for word in task.words()}
    for word in words:
        common.require(word in known, f"No task here is called {word}. Choose among: {', '.join(sorted(known))}.")
    return [task for task in tasks if task.words() & set(words)]


def read_diff(path: str) -> str:
    """The text of a file that holds hunks."""
    common.require(Path(path).is_file(), f"There is no diff at {path}.")
    return Path(path).read_text("utf-8")


def find_departure(script: str, name: str) -> Departure:
    """One that can be taken out."""
    removable = {departure.name: departure for departure in DEPARTURES.get(script, ()) if not departure.exempt}
    common.require(name in removable, f"--without takes one of: {', '.join(removable)}.")
    return removable[name]


def require_a_change(variant: Variant) -> None:
    """Refuse a diff that does not fit, and a variant that is the script itself."""
    try:
        is_edited = snapshot(variant.script, variant.diff) != snapshot(variant.script, "")
    except (ValueError, SyntaxError) as error:
        raise common.InputError(f"The diff does not fit {variant.script}.py: {error}") from None
    common.require(is_edited or variant.flags, "Nothing differs. Give --flags, --without, or a --diff of the code.")


def main(
    script: str,
    /,
    flags: str = "",
    diff: str | None = None,
    without: str | None = None,
    parent: bool = False,
    only: tuple[str, ...] = (),
    confirm: tuple[str, ...] = (),
    fresh_seeds: int = 5,
    unseen: bool = False,
    save: str | None = None,
    title: str = "",
    workers: int = 1,
) -> None:
    """Compare a script with a variant of it, on five tuning seeds. A run that was made before is not made again.

    Args:
        script: the name of one in algos/, such as ppo
        flags: what the variant is given, as in --flags="--gae-lambda 0.9"
        diff: a file that makes the variant from the script (see benchmarks/patching.py)
        without: take as the variant the removal of this departure, and save the result under its name
        parent: take an _lstm script as the variant, and compare it with the script that lacks memory
        only: the names or kinds of the tasks to run, if the variant cannot affect the others
        confirm: the names or kinds of the tasks that also get fresh seeds; all is a kind
        fresh_seeds: how many they get
        unseen: use the family's unseen tasks, to check finished work
        save: keep the result under this name, for docs/departures.md
        title: what that page calls it
        workers: runs at a time; give each a core
    """
    tasks = tasks_of(script, unseen)
    common.require(script.endswith("_lstm") or not parent, "--parent is for the _lstm scripts.")
    variant = Variant(script, flags, read_diff(diff) if diff else "")
    if without:
        common.require(not any([flags, diff, unseen]), "--without takes no --flags, --diff or --unseen.")
        departure = find_departure(script, without)
        variant = Variant(script, departure.flags, departure.diff)
        only = only or (departure.affects,)
        save = save or without
    baseline = script.removesuffix("_lstm") if parent else script
    if baseline == script:
        require_a_change(variant)
    common.require(fresh_seeds >= 2, f"--fresh-seeds is {fresh_seeds}; it must be 2 or more.")

    tasks = choose(tasks, only or ["all"])
    seeds: dict[Task, Sequence[int]] = dict.fromkeys(tasks, TUNING_SEEDS)
    for task in choose(tasks, confirm):
        seeds[task] = range(TUNING_SEEDS.start, TUNING_SEEDS.stop + fresh_seeds)
    comparison = compare(baseline, variant, seeds, workers)
    print(task_table(comparison))
    print(f"\nThe variant less the script, over {len(tasks)} tasks: {comparison.overall()}")
    print(f"The variant is: {comparison.verdict()}")
    if save:
        comparison.title = title or save
        comparison.save(save)


if __name__ == "__main__":
    with common.report_errors():
        tyro.cli(main)
