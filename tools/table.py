"""A table of any finished runs' final scores. Runs that differ only in their seed are one variant.

python tools/table.py runs/study/*
python tools/table.py runs/study/* --output scores.tex

A label names the script, and whatever tells its variant from the others:

    ppo.py gamma=0.9                      a setting that other runs of that script on that env do not have
    mine.py@5d41402a                      one among several versions of the code
    ppo.py env-code=7d793037              one among several versions of the env's module
    bc.py demos=d.npz                     the demonstrations, which are known by their content
    ppo.py init-from=(bc.py)              began from runs of that variant, whichever their seeds
    ppo.py resume=(ppo.py)                resumed with other settings, or extended
    ppo.py evaluated=(checkpoint=best)    scored by --evaluate, in another way than at the end of a run
    ppo.py trained-on=(Hopper-v4)         scored on another env
    ppo.py steps=4096                     scored at another step than otherwise equal runs
"""

import itertools
import json
import math
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

if not __package__:  # run as a file; in a checkout, plainrl is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from plainrl import common, support

intervals = support.study.intervals
variants = support.study.variants

Result = dict[str, Any]  # what a result.json holds

_MEASURES = {"return": "eval_returns", "success": "eval_successes"}


class Row(NamedTuple):
    """One variant's scores on one env, or its summary over all envs."""

    env: str
    variant: str
    measure: str
    mean: float
    interval: tuple[float, float]  # NaNs from one seed
    seeds: list[int | None]
    scores: np.ndarray  # [seeds]


# ---- Reading


def _read_results(runs: list[str]) -> dict[Path, Result]:
    """By path, the result of each run that has a score."""
    results = {}
    unscored = []
    for path in variants.paths_of(runs):
        file = _result_file(path)
        result = support.storage.load_result(file) if file else None
        if result and result["eval_returns"]:
            results[path] = result
        elif file or path.is_dir():  # any other file is a stray that * has matched, such as an earlier table
            unscored.append(str(path))
    common.require(results, "None of these has finished with an evaluation. Give run folders, as runs/study/* does.")
    if unscored:
        common.notice(f"left out, for want of a final score: {', '.join(unscored)}")
    return results


def _result_file(path: Path) -> Path | None:
    """The file that has the score of this folder or checkpoint."""
    if path.suffix == ".pt":
        advice = "Score it with its script's --evaluate and a --run-dir, and give that folder."
        common.require(path.with_suffix(".json").is_file(), f"{path} has no score of its own. {advice}")
        return path.with_suffix(".json")
    if path.match("step-*.json"):
        return path
    file = path / "result.json"
    return file if file.is_file() else None


# ---- The figures


def _rows(results: dict[Path, Result], ignore: tuple[str, ...], labels: tuple[str, ...]) -> list[Row]:
    """A row for each env, variant and measure. Of a run's several evaluations, that with the most episodes counts."""
    runs = [variants.run_of(result, path) for path, result in results.items()]
    groups = variants.group(runs, ignore, labels, priority=lambda run: len(results[run.path]["eval_returns"]))
    rows = []
    for env, by_label in groups.items():
        for label, members in by_label.items():
            by_seed = {run.seed: results[run.path] for run in members}
            rows += _rows_of_a_variant(env, label, by_seed)
    return rows


def _rows_of_a_variant(env: str, variant: str, by_seed: dict[int | None, Result]) -> list[Row]:
    rows = []
    results = by_seed.values()
    for measure, key in _MEASURES.items():
        if any(key in result for result in results):
            # Some envs tell of success only when it comes, so a run without the key had none.
            scores = np.array([np.mean(result.get(key, 0)) for result in results])
            interval = _within_range(measure, intervals.interval_of_mean(scores))
            rows.append(Row(env, variant, measure, float(scores.mean()), interval, list(by_seed), scores))
    return rows


def _within_range(measure: str, interval: tuple[float, float]) -> tuple[float, float]:
    """A success rate lies from 0 to 1, so its interval loses nothing by ending there."""
    if measure == "return":
        return interval
    low, high = np.clip(interval, 0, 1).tolist()
    return low, high


def _doubts(rows: list[Row]) -> list[str]:
    """A remark for each pair of variants whose order may be down to luck."""
    doubts = []
    for a, b in itertools.combinations(rows, 2):
        are_comparable = a.env == b.env and a.measure == b.measure
        if are_comparable and not intervals.differ(a.scores, b.scores):
            doubts.append(f"On {a.env}, there are too few seeds to tell {a.variant} from {b.variant} by {a.measure}.")
    return doubts


def _summaries(rows: list[Row]) -> list[Row]:
    """If there are several envs, the interquartile means of each variant that ran on all of them."""
    envs = {row.env for row in rows}
    if len(envs) == 1:
        return []
    scores: dict[tuple[str, str], list[np.ndarray]] = {}  # by variant and measure, an array for each env
    for row in rows:
        comparable = _scaled_returns(row, rows) if row.measure == "return" else row.scores
        scores.setdefault((row.variant, row.measure), []).append(comparable)

    summaries = []
    for (variant, measure), by_env in scores.items():
        if len(by_env) == len(envs):
            summaries.append(_summary(variant, measure, by_env))
        elif measure == "return":
            common.notice(f"{variant} has no interquartile mean, since it did not run on every env.")
    return summaries


def _scaled_returns(row: Row, rows: list[Row]) -> np.ndarray:
    """Returns have no common scale, so on each env the table's worst run counts 0, and its best 1."""
    on_this_env = [other.scores for other in rows if other.env == row.env and other.measure == "return"]
    returns = np.concatenate(on_this_env)
    span = np.ptp(returns) or 1  # they may all be equal
    return (row.scores - returns.min()) / span


def _summary(variant: str, measure: str, by_env: list[np.ndarray]) -> Row:
    name = "scaled returns" if measure == "return" else measure
    mean = intervals.interquartile_mean(by_env)
    interval = _within_range(measure, intervals.interval_of_interquartile_mean(by_env))
    return Row("all", variant, f"interquartile mean of {name}", mean, interval, seeds=[], scores=np.empty(0))


# ---- The formats

_HEADER = ["env", "variant", "measure", "mean", "95% interval", "by seed"]
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a line, these two would belong to the \\ before it
    "*": "{*}",
}


def _number(x: float) -> str:
    return f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}"


def _cells(row: Row) -> list[str]:
    low, high = row.interval
    interval = "" if math.isnan(low) else f"{_number(low)} to {_number(high)}"
    by_seed = []
    for seed, score in zip(row.seeds, row.scores):
        by_seed.append(f"{'?' if seed is None else seed}: {_number(score)}")
    return [row.env, row.variant, row.measure, _number(row.mean), interval, ", ".join(by_seed)]


def _to_text(rows: list[Row]) -> str:
    grid = [_HEADER, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*grid)]
    lines = []
    for cells in grid:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _to_markdown(rows: list[Row]) -> str:
    grid = [_HEADER, ["---"] * len(_HEADER), *map(_cells, rows)]
    lines = []
    for cells in grid:
        escaped = [re.sub(r"([\\|*_`<\[$])", r"\\\1", cell) for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |\n")
    return "".join(lines)


def _to_latex(rows: list[Row]) -> str:
    lines = [r"\begin{tabular}{lllrrl} \hline", _latex_line(_HEADER), r"\hline"]
    lines += [_latex_line(_cells(row)) for row in rows]
    lines.append(r"\hline \end{tabular}")
    return "\n".join(lines) + "\n"


def _latex_line(cells: list[str]) -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    return " & ".join(cell.translate(escapes) for cell in cells) + r" \\"


def _to_csv(rows: list[Row]) -> str:
    grid: list[list] = [["env", "variant", "measure", "mean", "low", "high", "seeds", "scores"]]
    for row in rows:
        names = [row.env, row.variant, row.measure]
        grid.append([*names, row.mean, *row.interval, json.dumps(row.seeds), row.scores.tolist()])
    return support.study.spreadsheets.to_csv(grid)


_FORMATS = {".csv": _to_csv, ".md": _to_markdown, ".tex": _to_latex}


def table(
    runs: list[str], /, output: str | None = None, labels: tuple[str, ...] = (), ignore: tuple[str, ...] = ()
) -> None:
    """Each variant's final return and success rate on each env, with a 95% interval over its seeds.

    Args:
        runs: run folders
        output: also write, or replace, this file: .csv, .md or .tex
        labels: your own names for the variants, in the order in which the runs first show each
        ignore: pool runs even if they differ in these settings, such as init-from
    """
    if output:
        common.require(Path(output).suffix in _FORMATS, f"{output} must end in .csv, .md or .tex.")
    rows = _rows(_read_results(runs), ignore, labels)
    doubts = _doubts(rows)
    rows += _summaries(rows)

    print(_to_text(rows), *doubts, sep="\n")
    if output:
        path = Path(output).expanduser()
        text = _FORMATS[path.suffix](rows)
        support.files.write_atomically(path, text.encode())
        print(f"Wrote {path}")


def main() -> None:
    """The command."""
    with common.report_errors():
        tyro.cli(table)


if __name__ == "__main__":
    main()
