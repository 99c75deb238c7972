"""A script beside a variant of it: the scores, their mean difference, and what follows from that."""

import dataclasses
import importlib.metadata
import json
import math
import subprocess
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from plainrl.support.study.intervals import student_quantile
from plainrl.support.study.jobs import run_all

from benchmarks.patching import ROOT
from benchmarks.scoreboard import runs
from benchmarks.scoreboard.families import Task
from benchmarks.scoreboard.runs import Variant
from benchmarks.sweep import RESULTS, provenance
from plainrl import common

FOLDER = RESULTS / "scoreboard"
TUNING_SEEDS = range(100, 105)  # later ones are fresh: they only confirm what these suggest
LARGE_GAP = 0.1  # on one task, this is enough to decide


class Pair(NamedTuple):
    """The normalised scores of the script and of its variant, with one seed."""

    seed: int
    script: float
    variant: float


class Estimate(NamedTuple):
    """A mean difference, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    def excludes_zero(self) -> bool:
        """Whether seeds alone are unlikely to have made the difference."""
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.mean:+.3f} ({self.low:+.3f} to {self.high:+.3f})"


def mean_difference(tasks: Sequence[Sequence[Pair]]) -> Estimate:
    """The variant's score less the script's, averaged over the tasks. The interval is for other seeds of these tasks.

    Runs with one seed are alike until the variant first acts, so the differences are taken seed by seed. Tasks differ
    in their spread, so the degrees of freedom are Welch and Satterthwaite's.
    """
    gaps = [np.array([pair.variant - pair.script for pair in pairs]) for pairs in tasks]
    mean = float(np.mean([gap.mean() for gap in gaps]))
    counts = np.array([len(gap) for gap in gaps])
    variances = np.array([gap.var(ddof=1) for gap in gaps]) / counts  # of each task's mean
    if not variances.any():
        return Estimate(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    standard_error = math.sqrt(variances.sum()) / len(gaps)
    margin = student_quantile(freedom) * standard_error
    return Estimate(mean, mean - margin, mean + margin)


def tuning(pairs: Sequence[Pair]) -> list[Pair]:
    """Those of the tuning seeds."""
    return [pair for pair in pairs if pair.seed in TUNING_SEEDS]


def fresh(pairs: Sequence[Pair]) -> list[Pair]:
    """Those of the other seeds."""
    return [pair for pair in pairs if pair.seed not in TUNING_SEEDS]


def verdict_on_task(pairs: Sequence[Pair]) -> str | None:
    """What a large gap on the tuning seeds came to. Among a dozen tasks luck makes some, so it must show again."""
    first = mean_difference([tuning(pairs)]).mean
    if abs(first) < LARGE_GAP:
        return None
    direction = "better" if first > 0 else "worse"
    if not fresh(pairs):
        return f"perhaps {direction}"
    again = mean_difference([fresh(pairs)]).mean
    is_repeated = abs(again) >= LARGE_GAP and again * first > 0
    return direction if is_repeated and mean_difference([pairs]).excludes_zero() else None


@dataclasses.dataclass
class Comparison:
    """What was measured, and on which code."""

    variant: Variant
    scores: dict[str, list[Pair]]  # by the task's name
    source: dict[str, str]  # the commit, any edits to it, the CPU and the libraries' versions
    title: str = ""

    def overall(self) -> Estimate:
        """Over all tasks. It leaves the fresh seeds out, since those are given to tasks that were picked by score."""
        return mean_difference([tuning(pairs) for pairs in self.scores.values()])

    def verdict(self) -> str:
        """How the variant does: over all tasks, and on each where it differs by much."""
        overall = self.overall()
        findings = []
        if overall.excludes_zero():
            findings.append("better overall" if overall.mean > 0 else "worse overall")
        tasks_by_verdict: dict[str, list[str]] = {}
        for name, pairs in self.scores.items():
            if verdict := verdict_on_task(pairs):
                tasks_by_verdict.setdefault(verdict, []).append(name)
        for verdict, names in sorted(tasks_by_verdict.items(), key=lambda item: "perhaps" in item[0]):
            findings.append(f"{verdict} on {', '.join(names)}")
        return "; ".join(findings) or "a tie"

    def save(self, name: str) -> None:
        """Keep it among the committed results."""
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / f"{self.variant.script}__{name}.json").write_text(json.dumps(vars(self)) + "\n", "utf-8")


def saved_comparisons(script: str) -> dict[str, Comparison]:
    """The committed results for this script, by their names."""
    found = {}
    for path in sorted(FOLDER.glob(f"{script}__*.json")):
        saved = json.loads(path.read_text("utf-8"))
        scores = {task: [Pair(*pair) for pair in pairs] for task, pairs in saved["scores"].items()}
        name = path.stem.removeprefix(f"{script}__")
        found[name] = Comparison(Variant(*saved["variant"]), scores, saved["source"], saved["title"])
    return found


def describe_source(script: str) -> dict[str, str]:
    """Enough to rebuild the code that trains: the commit, and `git diff` of whatever is not committed."""
    patterns = [f":(glob){pattern}" for pattern in (*runs.SHARED_FILES, "benchmarks/scoreboard/families.py")]
    command = ["git", "diff", "--unified=1", "HEAD", "--", f"algos/{script}.py", *patterns]
    edits = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8").stdout
    versions = {name: importlib.metadata.version(name) for name in runs.LIBRARIES}
    return provenance() | {"edits": edits} | versions


def compare(script: str, variant: Variant, seeds: dict[Task, Sequence[int]], workers: int = 1) -> Comparison:
    """Score the script and the variant on each task with that task's seeds. Only missing runs are made."""
    source = describe_source(variant.script)
    sides = {"script": Variant(script), "variant": variant}
    jobs = {}
    for side, settings in sides.items():
        for task in seeds:
            for seed in seeds[task]:
                if not (runs.folder_of(settings, task, seed) / "result.json").exists():
                    jobs[f"{task.name}, seed {seed}, the {side}"] = partial(runs.finish, settings, task, seed)
    failed = run_all(jobs, lambda *_: None, workers, None)
    if failed:  # to leave them out would flatter a variant that diverges
        raise common.TrainingError(f"{failed} of {len(jobs)} runs failed, so there is no comparison.")

    scores: dict[str, list[Pair]] = {task.name: [] for task in seeds}
    for task in seeds:
        for seed in seeds[task]:
            both = [runs.score(settings, task, seed) for settings in sides.values()]
            scores[task.name].append(Pair(seed, *both))
    return Comparison(variant, scores, source)
