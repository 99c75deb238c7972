"""Write the tables, quoted figures and plots of the README and the manual, from benchmarks/results.

python -m benchmarks.report
"""

import json
import re
from typing import Any

import numpy as np
import tyro
from plainrl.support.study.intervals import interquartile_mean, interval_of_interquartile_mean

from benchmarks import curves, scripted, staleness
from benchmarks.experiments import EXPERIMENTS, EXPERTS, MUJOCO, PUBLISHED, Experiment
from benchmarks.resources import script_of
from benchmarks.scoreboard.tables import departures, family, trials
from benchmarks.sooner import CONTESTS, timed_script
from benchmarks.speed import RACES, is_measured
from benchmarks.sweep import RESULTS, ROOT, humanoid_distance, random_return
from plainrl import common
from tools.plot import draw

PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "checks.md", *sorted(ROOT.glob("docs/*.md"))]
STALE = "†"  # marks a figure whose script has changed since it was measured
LABELS = {  # of a curve, by its experiment's suffix
    "control": "no memory",
    "thinned": "every 20th step",
    "constant": "constant reward",
}
BASELINES = {  # an experiment's suffix, and the title of its column
    "cloning": "cloning",
    "control": "with `--no-memory`",
    "prior": "with `--no-plan`",
    "sb3": "Stable-Baselines3",
}


def load(name: str, seeds: tuple[int, ...] = ()) -> list[dict[str, Any]]:
    """Every seed's result, or none if any is missing."""
    paths = [RESULTS / f"{name}__{seed}.json" for seed in seeds or EXPERIMENTS[name].seeds]
    return [json.loads(path.read_text("utf-8")) for path in paths] if all(path.exists() for path in paths) else []


def score(experiment: Experiment, result: dict[str, Any]) -> float:
    if experiment.measure == "normalised":
        floor = random_return(experiment.command.split()[2])
        return (result["return"] - floor) / ((experiment.expert_return or result["expert_return"]) - floor)
    if experiment.measure == "length":  # on these tasks a return is plus or minus the episode's length
        return abs(result["length"] / abs(result["expert_return"]) - 1)
    return result[experiment.measure]


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}" if abs(x) >= 2 else f"{x:.3f}"


def table(header: str, rows: list[list[str]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def pasteable(experiment: Experiment, name: str = "") -> str:
    """The shell command. A run that another experiment starts from is given the folder that the other names."""
    script, _, flags = experiment.command.partition(" ")
    flags = re.sub(r"@([\w-]+)", r"\1.npz", flags)
    flags = re.sub(r"%([\w-]+)", r"runs/\1", flags)
    if any(f"%{name}" in other.command.split() for other in EXPERIMENTS.values()):
        flags += f" --run-dir runs/{name}"
    return f"python algos/{script}.py {flags} --eval-episodes {experiment.episodes}"


def by_seed(name: str) -> list[float]:
    return [score(EXPERIMENTS[name], result) for result in load(name)]


def mark(name: str) -> str:
    """STALE if any of the experiment's results is, or any of the experiment that it starts from."""
    experiment = EXPERIMENTS[name]
    starts = re.findall(r"%([\w-]+)", experiment.command)
    is_stale = any(staleness.is_stale(experiment, result) for result in load(name))
    return STALE if is_stale or any(map(mark, starts)) else ""


def mean(name: str) -> str:
    return number(float(np.mean(by_seed(name)))) + mark(name) if load(name) else "not measured"


def sampled_by_seed(name: str) -> list[float]:
    """Each run's mean training return at nine tenths of its steps."""
    returns = []
    for result in load(name):
        so_far = [score for step, score in result["curve"] if step <= 0.9 * result["steps"]]
        returns.append(so_far[-1])
    return returns


def sampled(name: str) -> str:
    return number(float(np.mean(sampled_by_seed(name)))) + mark(name)


def listed(figures: list[float]) -> str:
    """The mean, and each seed's figure."""
    return f"**{number(float(np.mean(figures)))}** ({', '.join(map(number, figures))})"


def summary(name: str) -> str:
    return listed(by_seed(name)) + mark(name)


def chosen_by(words: tuple[str, ...] | list[str]) -> list[str]:
    """The experiments that these words name, in full or by their first part. Baselines are left out."""
    names = [name for name in EXPERIMENTS if name.split("-")[-1] not in BASELINES]
    return [name for name in names if name in words or name.split("-")[0] in words]


def others(*words: str) -> str:
    """The scores of those among these experiments that the manual does not show."""
    manual = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    shown = chosen_by(" ".join(re.findall(r"<!-- scores (.*?) -->", manual)).split())
    return scores(*(name for name in chosen_by(words) if name not in shown))


def scores(*words: str) -> str:
    """A row for each of these experiments. Its baseline, if it has one, gets a column and no row."""
    names = chosen_by(words)
    suffixes = [suffix for suffix in BASELINES if any(f"{name}-{suffix}" in EXPERIMENTS for name in names)]
    rows = []
    for name in filter(load, names):
        experiment = EXPERIMENTS[name]
        command = f"`{pasteable(experiment, name)}`"
        if experiment.diff:
            command += ", edited to give a constant reward"
        measure = experiment.measure.replace("length", "length error")
        baselines = [f"{name}-{suffix}" for suffix in suffixes]
        cells = [summary(other) if other in EXPERIMENTS and load(other) else "" for other in baselines]
        rows.append([command, f"{load(name)[0]['steps']:,}", measure, summary(name), *cells])
    header = ", ".join(["command, steps, measure, mean (by seed)", *(BASELINES[suffix] for suffix in suffixes)])
    due = [name + ending for name in names for ending in ["", *(f"-{suffix}" for suffix in suffixes)]]
    missing = ", ".join(f"`{name}`" for name in due if name in EXPERIMENTS and not load(name))
    return table(header, rows) + (f"\n\nNot measured: {missing}." if missing else "")


def costs(*names: str) -> str:
    """What each experiment's runs cost, on one core."""
    rows = []
    for name in names:
        minutes = [result["seconds"] / 60 for result in load(name)]
        if minutes:
            cells = [f"{load(name)[0]['steps']:,}", summary(name), f"{np.mean(minutes):.1f}"]
            rows.append([f"`{pasteable(EXPERIMENTS[name])}`", *cells])
    return table("command, steps, return (by seed), minutes", rows)


def travel() -> str:
    """Returns and distances on Humanoid-v4, where a policy that only stands earns most of the expert's return."""
    shipped = ROOT / "algos" / "demos" / "Humanoid-v4.npz"
    with np.load(shipped) as steps:
        expert_return = steps["rewards"].sum() / (steps["terminations"] | steps["truncations"]).sum()
    rows = [["the expert's episodes", number(expert_return), number(humanoid_distance(shipped))]]
    for name, experiment in EXPERIMENTS.items():
        if experiment.travels and load(name):
            label = (LABELS | BASELINES).get(name.split("-")[-1], f"`{name.split('-')[0]}.py`")
            rows.append([label, *(listed([x[key] for x in load(name)]) for key in ("return", "distance"))])
            rows[-1][0] += mark(name)
    return table("policy, return (by seed), metres forward (by seed)", rows)


def experts() -> str:
    """The commands that record the rows' demonstrations."""
    lines = [f"python -m benchmarks.scripted {name} {name}.npz" for name in scripted.EXPERTS]
    lines += [f"{pasteable(expert)} --seed 100 --save-demos {name}.npz" for name, expert in EXPERTS.items()]
    return "\n".join(["```sh", *lines, "```"])


def headline(name: str) -> str:
    experiment = EXPERIMENTS[name]
    measure = "" if experiment.measure == "return" else f" {experiment.measure}"
    return f"**{mean(name)}**{measure} on {common.env_name(experiment.command.split()[2])}"


def published() -> str:
    rows = []
    for script, sources in PUBLISHED.items():
        measures = {
            "most likely actions; final policy": by_seed,
            "sampled actions; training episodes at 0.9M steps": sampled_by_seed,
        }
        for measure, ours in measures.items():
            names = [f"{script}-{env.lower()}" for env in MUJOCO]
            cells = [f"**{np.mean(ours(x)):,.0f}** ± {np.std(ours(x)):,.0f}{mark(x)}" if load(x) else "" for x in names]
            rows.append([script.upper(), "plainrl", measure, *cells])
        for source, measure, figures in sources:
            rows.append([script.upper(), source, measure, *("" if x is None else f"{x:,}" for x in figures)])
    return table(f"method, source, measure, {', '.join(MUJOCO)}", rows)


def ratios() -> str:
    """Our returns over each source's, with its kind of action. Where that is not stated, ours are sampled."""
    rows = []
    for script, sources in PUBLISHED.items():
        for source, measure, figures in sources:
            ours = by_seed if measure.startswith("most likely") else sampled_by_seed
            runs = {env: ours(f"{script}-{env.lower()}") for env in MUJOCO}
            shares = {env: np.array(runs[env]) / x for env, x in zip(MUJOCO, figures) if x and x > 0 and runs[env]}
            if shares:
                pooled = list(shares.values())
                low, high = interval_of_interquartile_mean(pooled)
                middle = f"{interquartile_mean(pooled):.2f} ({low:.2f} to {high:.2f})"
                cells = [f"{shares[env].mean():.2f}" if env in shares else "" for env in MUJOCO]
                rows.append([script.upper(), source, "most likely" if ours is by_seed else "sampled", *cells, middle])
    return table(f"method, source, our actions, {', '.join(MUJOCO)}, interquartile mean", rows)


def speed() -> str:
    rows = []
    for name, race in RACES.items():
        for path in RESULTS.glob(f"speed-{name}.json"):
            rates = np.array(json.loads(path.read_text("utf-8"))["rates"])  # [turns, 2]
            low, high = np.percentile(rates[:, 0] / rates[:, 1], [0, 100])
            ours, theirs = np.median(rates, axis=0)
            ratio = f"**{ours / theirs:.2f}** ({low:.2f} to {high:.2f})"
            ratio += "" if is_measured(name) else STALE
            rows.append([race.work, race.against, f"{number(ours)}, {number(theirs)}", ratio])
    missing = ", ".join(f"`{name}`" for name in RACES if not (RESULTS / f"speed-{name}.json").exists())
    return table("work, against, the two rates, ratio (range)", rows) + f"\n\nNot measured: {missing}." * bool(missing)


def timing(run: dict[str, Any]) -> str:
    return f"{run['seconds']:,.0f}" if run["reached"] else f"over {run['seconds']:,.0f} (best {run['best']:,.0f})"


def timing_mark(result: dict[str, Any], script: str) -> str:
    """STALE if this script has changed since the result was measured."""
    return "" if result.get("script") == staleness.script_digest(script) else STALE


def contest_mark(name: str) -> str:
    result = json.loads((RESULTS / f"sooner-{name}.json").read_text("utf-8"))
    return timing_mark(result, timed_script(name))


def sooner() -> str:
    """A run that did not reach the goal counts as endless if it is ours, and as ending there if it is the peer's."""
    rows = []
    for name, (work, against, *_) in CONTESTS.items():
        for path in RESULTS.glob(f"sooner-{name}.json"):
            ours, theirs = (json.loads(path.read_text("utf-8"))[side] for side in ("ours", "theirs"))
            cells = [", ".join(map(timing, runs)) for runs in (ours, theirs)]
            bound = np.median([x["seconds"] for x in theirs])
            exact = bound == np.median([x["seconds"] if x["reached"] else np.inf for x in theirs])
            ratio = float(bound / np.median([x["seconds"] if x["reached"] else np.inf for x in ours]))
            verdict = f"{ratio:.1f}" if exact else f"over {ratio:.1f}" if ratio else "unknown"
            rows.append([work, cells[0], against, cells[1], verdict + contest_mark(name)])
    missing = ", ".join(f"`{name}`" for name in CONTESTS if not (RESULTS / f"sooner-{name}.json").exists())
    header = "work, seconds by seed, against, its seconds, ratio of the medians"
    return table(header, rows) + f"\n\nNot measured: {missing}." * bool(missing)


def seconds(contest: str, side: str) -> str:
    """One side's median time to the goal. It is a lower bound if a stopped run decides it."""
    runs = json.loads((RESULTS / f"sooner-{contest}.json").read_text("utf-8"))[side]
    bound = np.median([x["seconds"] for x in runs])
    exact = bound == np.median([x["seconds"] if x["reached"] else np.inf for x in runs])
    median = f"{bound:.0f}" if exact else f"over {int(bound)}"
    return median + contest_mark(contest)


def handover() -> str:
    """PPO from a trained policy, beside that policy's own score."""
    rows = []
    for name, experiment in EXPERIMENTS.items():
        if name.startswith("handover-") and load(name):
            (start,) = re.findall(r"%([\w-]+)", experiment.command)
            before = [result[experiment.measure] for result in load(start, experiment.seeds)]
            scores = np.array([result["evaluations"] for result in load(name)])[..., 1]  # [seeds, evaluations]
            figures = [listed(before), listed(scores.min(1).tolist()), summary(name)]
            rows.append([f"`{pasteable(experiment)}`", experiment.measure, *figures])
    return table("command, measure, the start (by seed), lowest, final", rows)


def practice() -> str:
    """GAIL from a clone, beside that clone on the same episodes."""
    rows = []
    for name, experiment in EXPERIMENTS.items():
        if name.startswith("practice-") and load(name):
            clone = summary(name.replace("practice-", "clone-"))
            rows.append([f"`{pasteable(experiment)}`", experiment.measure, clone, summary(name)])
    return table("command, measure, the clone (by seed), after GAIL", rows)


def resource_rows(name: str, result: dict[str, Any]) -> list[list[str]]:
    """What one of resources.py's results says."""
    if name == "loading":
        (few, short), (many, long) = result["seconds"].items()
        return [[f"seconds to load {int(few):,} and {int(many):,} rows", f"{short}, {long}", f"{long / short:.1f}"]]
    if name == "peak":
        return [["the README's first command: peak MB", f"{result['megabytes']:.0f}", ""]]
    if name == "scaling":
        return [
            [f"`gail.py`: {unit}, and with ten times the {what}", f"{small}, {large}", f"{large / small:.1f}"]
            for what, pairs in result["tenfold"].items()
            for unit, (small, large) in pairs.items()
        ]
    early, late = result["megabytes"][0], result["megabytes"][-1]
    label = f"`{name}.py`: resident MB in the first and last tenth of {result['steps']:,} steps"
    return [[label, f"{early:.0f}, {late:.0f}", f"{late / early:.3f}"]]


def resources() -> str:
    rows = []
    for path in sorted(RESULTS.glob("resources-*.json")):
        name = path.stem.removeprefix("resources-")
        result = json.loads(path.read_text("utf-8"))
        for label, measured, ratio in resource_rows(name, result):
            rows.append([label, measured + timing_mark(result, script_of(name)), ratio])
    for path in RESULTS.glob("fisher.json"):
        result = json.loads(path.read_text("utf-8"))
        for name, (kl, matrix) in result["milliseconds"].items():
            label = f"{name}: ms for a solve with `--fisher kl` and `matrix`"
            rows.append([label, f"{kl}, {matrix}{timing_mark(result, 'trpo')}", f"{kl / matrix:.2f}"])
    return table("what, measured, ratio", rows)


def machines() -> str:
    results = [json.loads(path.read_text("utf-8")) for path in RESULTS.glob("*.json")]
    versions = {f"{name} {version}" for result in results for name, version in result.get("versions", {}).items()}
    cpus = sorted({result["cpu"] for result in results if "cpu" in result})
    return f"Measured on {' and '.join(cpus)}, with {', '.join(sorted(versions))}."


def fill(text: str) -> str:
    """Replace whatever stands between <!-- function arguments --> and <!-- end -->."""
    tables = (scores, others, costs, travel, experts, published, ratios, speed, sooner, handover, practice, resources)
    scoreboard = (departures, trials, family)
    figures = (mean, sampled, headline, seconds, machines)
    makers: dict[str, Any] = {f.__name__: f for f in (*tables, *scoreboard, *figures)}

    def block(match: re.Match) -> str:
        name, *arguments = match[1].split()
        return match[2].join([f"<!-- {match[1]} -->", makers[name](*arguments), "<!-- end -->"])

    return re.sub(r"<!-- ([\w -]+) -->(\n?).*?<!-- end -->", block, text, flags=re.DOTALL)


def plot(file: str, panels: dict[str, str], columns: int) -> None:
    """Learning curves. `panels` maps each title to a regular expression for its experiments' names."""
    from_scratch = [name for name, x in EXPERIMENTS.items() if "--init-from" not in x.command]
    trained = [name for name in from_scratch if any(result["curve"] for result in load(name))]
    drawn: dict[str, dict[str, list[np.ndarray]]] = {}
    for title, pattern in panels.items():
        for name in filter(re.compile(pattern).fullmatch, trained):
            label = LABELS.get(name.split("-")[-1], f"{name.split('-')[0]}.py")
            drawn.setdefault(title, {})[label] = [np.array(result["curve"]) for result in load(name)]
    draw(drawn, "training return", columns).savefig(ROOT / "docs" / file, dpi=100)


def plot_curves() -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((12, 2.9 * len(curves.CASES)), layout="constrained")
    panels: Any = figure.subfigures(len(curves.CASES))
    for panel, (name, case) in zip(panels, curves.CASES.items()):
        runs = json.loads((RESULTS / f"curves-{name}.json").read_text("utf-8"))["runs"]
        panel.suptitle(case.command.replace(" ", ".py ", 1), size="medium", weight="bold")
        for axes, tag in zip(panel.subplots(1, len(case.tags)), case.tags):
            for (fault, points), colour in zip(runs.items(), ("C0", "C3", "C1")):
                axes.plot(*np.transpose(points[tag]), color=colour, label=fault or "healthy")
            axes.set_title(tag, size="medium")
            axes.set_yscale("log" if tag == "losses/approx_kl" else "linear")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "curves.png", dpi=90)


def plot_dog() -> None:
    """A run's steps all cost about the same, so its time is spread evenly over them."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((9, 3.2), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for name in filter(load, ["dog-sac-long", "dog-ppo", "dog-tdmpc2"]):
        (result,) = load(name)
        steps, returns = np.transpose(result["curve"])
        by_steps.plot(steps, returns, label=f"{name.split('-')[1]}.py")
        by_time.plot(steps / result["steps"] * result["seconds"] / 60, returns)
    by_steps.set(xlabel="env steps", ylabel="training return", xscale="log")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_steps.legend(frameon=False)
    by_time.set(xlabel="minutes on one core")
    figure.savefig(ROOT / "docs" / "dog.png", dpi=100)


def main() -> None:
    for page in PAGES:
        page.write_text(fill(page.read_text("utf-8")), "utf-8")
    plot("mujoco.png", {f"{env}-v4": f"(ppo|trpo|a2c|sac)-{env.lower()}" for env in MUJOCO}, 3)
    imitation = {f"{env}-v4": env.lower() for env in MUJOCO[:4]} | {
        "Hopper-v4, CILO's expert": "cilo",
        "Pillar": "pillar",
    }
    plot("imitation.png", {title: f"gail-{name}.*" for title, name in imitation.items()}, 3)
    memory = {"RepeatPreviousEasy": "repeat", "PositionOnlyCartPoleEasy": "position", "PendulumNoVelocity": "pendulum"}
    memory |= {"MemoryS9": "minigrid", "MazeS2": "maze", "CartPoleNoVelocity": "cartpole"}
    plot("memory.png", {title: f"(ppo|trpo)_lstm-{name}.*" for title, name in memory.items()}, 3)
    plot_curves()
    plot_dog()


if __name__ == "__main__":
    tyro.cli(main)
