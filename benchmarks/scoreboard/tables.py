"""The scoreboard's tables in Markdown, for the terminal and for docs/departures.md."""

from collections.abc import Sequence

import numpy as np

from benchmarks.scoreboard.comparison import Comparison, fresh, mean_difference, saved_comparisons, tuning
from benchmarks.scoreboard.departures import DEPARTURES
from benchmarks.scoreboard.families import FAMILIES, OURS

RESULT_COLUMNS = ["tasks", "difference (95% interval)", "verdict", "measured on"]


def _markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean_and_seeds(scores: Sequence[float]) -> str:
    each = " ".join(f"{score:.2f}" for score in scores)
    return f"{np.mean(scores):.2f} ({each})"


def task_table(comparison: Comparison) -> str:
    """Each task's normalised scores, with any fresh seeds in a row of their own."""
    rows = []
    for name, pairs in comparison.scores.items():
        for label, chosen in {name: tuning(pairs), f"{name}, fresh seeds": fresh(pairs)}.items():
            if chosen:
                script = _mean_and_seeds([pair.script for pair in chosen])
                variant = _mean_and_seeds([pair.variant for pair in chosen])
                rows.append([label, script, variant, str(mean_difference([chosen]))])
    return _markdown(["task", "script (by seed)", "variant (by seed)", "difference (95% interval)"], rows)


def _result_cells(name: str, comparison: Comparison) -> list[str]:
    code = comparison.source["commit"]
    if comparison.source["edits"]:
        code += ", edited"
    link = f"[{code}](../benchmarks/results/scoreboard/{comparison.variant.script}__{name}.json)"
    tasks = ", ".join(comparison.scores) if len(comparison.scores) <= 3 else str(len(comparison.scores))
    return [tasks, str(comparison.overall()), comparison.verdict(), link]


def departures(script: str) -> str:
    """Each departure of the script, its source, and how the script does without it."""
    saved = saved_comparisons(script)
    rows = []
    for departure in DEPARTURES[script]:
        cells = ["", "", departure.exempt or "not measured", ""]
        if departure.name in saved:
            cells = _result_cells(departure.name, saved[departure.name])
        rows.append([departure.name, departure.what, departure.source, *cells])
    return _markdown(["name", "departure", "source", *RESULT_COLUMNS], rows)


def trials(*scripts: str) -> str:
    """The saved comparisons that are not the removal of a present departure."""
    rows = []
    for script in scripts:
        present = {departure.name for departure in DEPARTURES.get(script, ())}
        for name, comparison in saved_comparisons(script).items():
            if name not in present:
                rows.append([f"`{script}.py`", comparison.title, *_result_cells(name, comparison)])
    return _markdown(["script", "variant", *RESULT_COLUMNS], rows)


def family(name: str) -> str:
    """A family's tasks, the unseen ones last."""
    rows = []
    for task in (*FAMILIES[name].tasks, *FAMILIES[name].unseen):
        label = task.name if task in FAMILIES[name].tasks else f"{task.name} (unseen)"
        start = f"`{task.start}`" if task.start else ""
        scale = f"{task.measure}, {task.low:,g} to {task.high:,g}"
        rows.append([label, task.env_id.removeprefix(OURS), task.kinds, f"`{task.flags}`", start, scale])
    return _markdown(["task", "env", "kinds", "flags", "starts from", "scores 0 to 1"], rows)
