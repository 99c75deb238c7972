"""Write the tables of docs/benchmarks.md, the README's headline figures and the plot from benchmarks/results.

python -m benchmarks.report
"""

import functools
import itertools
import json
import re
from typing import Any

import numpy as np

import common
from benchmarks.experiments import EXPERIMENTS, Experiment
from benchmarks.handover import FIRST_UPDATES, GOAL
from benchmarks.sweep import RESULTS, ROOT

HEADLINES = ["gail-hopper", "ppo-hopper", "trpo-hopper", "a2c-hopper"]


def load(name: str, seeds: tuple[int, ...]) -> list[dict[str, Any]]:
    """The results of the first seeds, as far as they have been measured."""
    paths = [RESULTS / f"{name}__{seed}.json" for seed in seeds]
    return [json.loads(path.read_text()) for path in itertools.takewhile(lambda path: path.exists(), paths)]


@functools.cache
def random_return(env_id: str) -> float:
    """The mean of 100 episodes of uniformly random actions."""
    env, total = common.make_env(common.RunArgs(env_id)), 0.0
    env.action_space.seed(0)
    for seed in range(100):
        env.reset(seed=seed)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, ended = total + float(reward), terminated or truncated
    return total / 100


def score(experiment: Experiment, result: dict[str, Any]) -> float:
    if experiment.measure == "normalised":
        floor = random_return(experiment.command.split()[2])
        return (result["return"] - floor) / (result["expert_return"] - floor)
    if experiment.measure == "length":  # on these tasks a return is plus or minus the episode's length
        return abs(result["length"] / abs(result["expert_return"]) - 1)
    return result[experiment.measure]


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}" if abs(x) >= 2 else f"{x:.3f}"


def table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def row(name: str) -> list[str]:
    experiment, results = EXPERIMENTS[name], load(name, EXPERIMENTS[name].seeds)
    script, _, *rest = experiment.command.replace("benchmarks.tasks:", "").split()
    scores, mean, target = [score(experiment, result) for result in results], "", ""
    if experiment.target is not None:
        target = f"{'at most ' * (experiment.measure == 'length')}{experiment.target:,}"
    if len(scores) == len(experiment.seeds):
        mean = f"**{number(float(np.mean(scores)))}**"
        if experiment.target is not None:
            margin = (np.mean(scores) - experiment.target) * (-1 if experiment.measure == "length" else 1)
            target += " **(missed)**" * bool(margin < 0)
    by_seed = ", ".join([*map(number, scores), *["not run"] * (len(experiment.seeds) - len(scores))])
    steps = f"{results[0]['steps']:,}" if results else ""
    measure = experiment.measure.replace("length", "length error")
    return [f"`{script}.py`", f"`{' '.join(rest)}`", steps, measure, by_seed, mean, target]


def scores(*scripts: str) -> str:
    rows = [row(name) for name in EXPERIMENTS if name.split("-")[0] in scripts]
    return table("script, task, steps, measure, by seed, mean, target", rows)


def headlines() -> str:
    rows = [[row(name)[i] for i in (0, 2, 3, 5)] for name in HEADLINES]
    return table("script, steps, measure, mean over seeds", rows)


def handover() -> str:
    rows = []
    for seed, result in enumerate(load("handover", (1, 2, 3)), 1):
        lowest = min(x for _, x in result["tuned"][:FIRST_UPDATES]) / result["clone"]
        steps = [next((f"{step:,}" for step, x in result[run] if x >= GOAL), "never") for run in ("tuned", "scratch")]
        rows.append([str(seed), number(result["expert_return"]), number(result["clone"]), f"{lowest:.0%}", *steps])
    return table(f"seed, expert, clone, lowest share of the clone's return, steps to {GOAL}, from scratch", rows)


def resources() -> str:
    rows = []
    for path in sorted(RESULTS.glob("resources-*.json")):
        result, name = json.loads(path.read_text()), path.stem.removeprefix("resources-")
        if name == "loading":
            (few, short), (many, long) = result["seconds"].items()
            label = f"seconds to load {int(few):,} and {int(many):,} rows"
            rows.append([label, f"{short}, {long}", f"{long / short:.1f}", "about 10"])
        else:
            early, late = result["megabytes"][0], result["megabytes"][-1]
            label = f"`{name}.py`: resident MB in the first and last tenth of {result['steps']:,} steps"
            rows.append([label, f"{early:.0f}, {late:.0f}", f"{late / early:.3f}", "at most 1.05"])
    for path in RESULTS.glob("fisher.json"):
        for name, (kl, matrix) in json.loads(path.read_text())["milliseconds"].items():
            label = f"{name}: ms for a solve with `--fisher kl` and `matrix`"
            rows.append([label, f"{kl}, {matrix}", f"{kl / matrix:.2f}", "1.3" + " **(missed)**" * (kl / matrix < 1.3)])
    return table("what, measured, ratio, target", rows)


def machines() -> str:
    results = [json.loads(path.read_text()) for path in RESULTS.glob("*.json")]
    versions = {f"{name} {version}" for result in results for name, version in result.get("versions", {}).items()}
    return f"Measured on {', '.join(sorted({result['cpu'] for result in results}))} with {', '.join(sorted(versions))}."


def fill(text: str) -> str:
    """Replace whatever stands between <!-- function arguments --> and <!-- end -->."""
    makers: dict[str, Any] = {f.__name__: f for f in (scores, headlines, handover, resources, machines)}

    def block(match: re.Match) -> str:
        name, *arguments = match[1].split()
        return f"<!-- {match[1]} -->\n{makers[name](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", block, text, flags=re.DOTALL)


def plot() -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name in HEADLINES:
        curves = np.array([result["curve"] for result in load(name, EXPERIMENTS[name].seeds)])  # [seeds, points, 2]
        steps, returns = curves[..., 0].mean(0) / 1000, curves[..., 1]
        axes.plot(steps, returns.mean(0), label=name.split("-")[0].upper())
        axes.fill_between(steps, returns.min(0), returns.max(0), alpha=0.15)
    axes.set(xlabel="thousands of steps", ylabel="training return", title="Hopper-v4: mean and range over seeds")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs" / "hopper.png", dpi=110)


if __name__ == "__main__":
    for page in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"):
        page.write_text(fill(page.read_text()))
    plot()
