"""The scoreboard: its interval covers the truth, its verdicts follow its rule, and no run is stale or repeated."""

import importlib
import json
import shlex
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from algos import ppo
from benchmarks import patching, scripted
from benchmarks.scoreboard import __main__ as command
from benchmarks.scoreboard import comparison, runs, tables
from benchmarks.scoreboard.comparison import Comparison, Pair, mean_difference
from benchmarks.scoreboard.departures import DEPARTURES
from benchmarks.scoreboard.families import FAMILIES, OURS, Family, Task
from benchmarks.scoreboard.runs import Variant
from plainrl import common
from tests.helpers import ROOT, SCRIPTS, main, name, refused

TINY = "--total-timesteps 32 --num-envs 2 --num-steps 8"
POLE = Task("pole", "new discrete", "CartPole-v1", TINY, low=10, high=30, episodes=2)
CLONE = POLE._replace(name="pole-clone", kinds="clone", start="bc --demos @balance --updates 2")


def pairs(gaps):
    """A task on which the variant differs by these, from seed 100 on."""
    return [Pair(100 + i, 0.5, 0.5 + gap) for i, gap in enumerate(gaps)]


def edit(old, new):
    """A diff of the first line of ppo.py that holds `old`."""
    line = next(line for line in Path(ppo.__file__).read_text("utf-8").splitlines() if old in line)
    return f"@@\n-{line}\n+{line.replace(old, new)}\n"


@pytest.fixture
def board(monkeypatch, tmp_path):
    """A family of two tiny tasks, with folders of its own."""
    monkeypatch.setattr(runs, "RUNS", tmp_path / "runs")
    monkeypatch.setattr("benchmarks.sweep.RUNS", tmp_path / "demos")
    monkeypatch.setattr(comparison, "FOLDER", tmp_path / "results")
    monkeypatch.setitem(FAMILIES, "on-policy", Family(("ppo",), (POLE, CLONE), (POLE._replace(name="other"),)))
    runs.snapshot.cache_clear()
    yield
    runs.snapshot.cache_clear()


@pytest.fixture
def launched(board, monkeypatch):
    """The flags of each run. None trains: its return is its seed's last digit, plus 10, and plus 4 for a variant."""
    seen = []

    def pretend(script, flags, log):
        seen.append(flags)
        score = 10 + int(flags[flags.index("--seed") + 1]) % 10 + 4 * ("--gamma" in flags)
        log.write_text("it diverged")
        if "nan" not in flags:
            log.with_name("result.json").write_text(json.dumps({"eval_returns": [score - 1, score + 1]}))

    monkeypatch.setattr(runs, "run_without_presets", pretend)
    return seen


def test_one_tasks_interval_is_the_paired_t_tests():
    task = [Pair(100 + i, 10 * i, 10 * i + gap) for i, gap in enumerate([1, 2, 3, 4, 5])]
    margin = 2.776 * (2.5 / 5) ** 0.5
    assert mean_difference([task]) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)


@pytest.mark.parametrize("spreads", [[0.1] * 12, [0.3] + [0.01] * 11, [0.3, 0.2, 0.1, 0]])
def test_the_interval_covers_the_true_difference_95_times_in_100(spreads):
    rng = np.random.default_rng(0)
    truths = np.linspace(-0.2, 0.4, len(spreads))
    covered = []
    for _ in range(600):
        estimate = mean_difference([pairs(rng.normal(truth, spread, 5)) for truth, spread in zip(truths, spreads)])
        covered.append(estimate.low <= 0.1 <= estimate.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)


NOISE = [-0.5, 0.5, -0.5, 0.5, 0]
DROP = [-0.2, -0.21, -0.19, -0.2, -0.2]


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (NOISE, [0] * 5, "a tie"),
        ([-0.05, -0.04, -0.06, -0.05, -0.05], [0] * 5, "worse overall"),
        (DROP, NOISE, "perhaps worse on a"),
        (DROP + DROP, NOISE, "worse on a"),
        (DROP + [-0.05] * 5, NOISE, "a tie"),  # the fresh seeds do not repeat it
        ([-1.0, 0.4, 0, 0, 0] * 2, NOISE, "a tie"),  # they do, but within the noise
        ([0.3] * 10, [0.05] * 5, "better overall; better on a"),
        ([0] * 5 + [-1] * 5, [0] * 5, "a tie"),  # fresh seeds only confirm
    ],
)
def test_a_verdict_needs_the_whole_family_or_a_large_gap_twice(first, second, verdict):
    assert Comparison(Variant("ppo"), {"a": pairs(first), "b": pairs(second)}, {}).verdict() == verdict


def test_a_comparison_is_normalised_and_repeats_no_run(launched, capsys):
    command.main("ppo", flags="--gamma 0.5", only=("new",))
    out = capsys.readouterr().out
    assert "| pole | 0.10 (0.00 0.05 0.10 0.15 0.20) | 0.30 (0.20 0.25 0.30 0.35 0.40) | +0.200 (" in out
    assert "perhaps better on pole" in out and len(launched) == 10

    command.main("ppo", flags="--gamma 0.5", only=("new",), confirm=("pole",), fresh_seeds=2)
    assert "better overall; better on pole" in capsys.readouterr().out
    assert [flags[flags.index("--seed") + 1] for flags in launched[10:]] == ["105", "106"] * 2


def test_a_recurrent_script_is_compared_with_its_parent(board, monkeypatch, capsys):
    def pretend(script, flags, log):
        result = {"eval_returns": [{"ppo": 20, "ppo_lstm": 15}[script.stem]]}
        log.with_name("result.json").write_text(json.dumps(result))

    monkeypatch.setattr(runs, "run_without_presets", pretend)
    monkeypatch.setitem(FAMILIES, "memory", Family(("ppo_lstm",), (POLE,), ()))
    command.main("ppo_lstm", parent=True)
    assert "over 1 tasks: -0.250" in capsys.readouterr().out
    with refused("--parent is for"):
        command.main("ppo", parent=True)


def test_both_sides_start_from_one_clone_for_each_seed(launched):
    command.main("ppo", flags="--gamma 0.5", only=("clone",), workers=2)
    starts = [flags[flags.index("--init-from") + 1] for flags in launched if "--init-from" in flags]
    assert (len(launched), len(starts), len(set(starts))) == (15, 10, 5)


def test_a_failed_run_is_never_left_out_of_the_mean(launched, capsys):
    with pytest.raises(common.TrainingError, match="5 of 10 runs failed"):
        command.main("ppo", flags="--gamma nan", only=("new",), save="idea")
    assert "it diverged" in capsys.readouterr().err and not comparison.saved_comparisons("ppo")


def test_a_saved_result_gets_a_row_that_names_its_code(launched):
    command.main("ppo", flags="--gamma 0.5", only=("new",), save="short", title="A short horizon")
    head = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout
    row = tables.trials("ppo").splitlines()[-1]
    assert row.startswith("| `ppo.py` | A short horizon | pole | +0.200 (+0.200 to +0.200) | ") and head.strip() in row


def test_a_departures_row_is_its_removal_on_the_tasks_that_it_can_affect(launched):
    command.main("ppo", without="falling-kl")
    assert sum("--init-from" in flags for flags in launched) == 10
    rows = {row.split()[1]: row for row in tables.departures("ppo").splitlines()}
    assert "| pole-clone | +0.000 (+0.000 to +0.000) | a tie |" in rows["falling-kl"]
    assert "not measured" in rows["annealing"] and "falling-kl" not in tables.trials("ppo")


def test_edits_that_are_not_committed_are_part_of_the_source(monkeypatch, tmp_path):
    (tmp_path / "support").mkdir()
    Path("support/envs.py").write_text("a = 1\n")
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm first"):
        subprocess.run(["git", *words.split()], check=True)
    monkeypatch.setattr(comparison, "ROOT", tmp_path)
    assert comparison.describe_source("ppo")["edits"] == ""
    Path("support/envs.py").write_text("a = 2\n")
    assert "-a = 1\n+a = 2\n" in comparison.describe_source("ppo")["edits"]


def test_whatever_can_change_a_run_changes_its_folder_and_prose_does_not(board, monkeypatch):
    def folder(variant=Variant("ppo"), task=CLONE, seed=100):  # noqa: B008
        return runs.folder_of(variant, task, seed)

    assert folder(Variant("ppo", diff=edit("# γ, the discount", "# a remark"))) == folder()
    assert folder(Variant("ppo", diff=edit("Play the policy", "Run the policy"))) == folder()
    folders = [folder(), folder(seed=101), folder(Variant("ppo", "--gamma 0.5"))]
    folders.append(folder(Variant("ppo", diff=edit("= 0.99 ", "= 0.5 "))))
    folders.append(folder(task=CLONE._replace(start="bc --demos @balance --updates 3")))
    scripted.record("balance", "demos/balance.npz", episodes=1)
    folders.append(folder())
    runs.snapshot.cache_clear()
    monkeypatch.setattr(runs, "shared_identity", lambda: "another support/")
    folders.append(folder())
    assert len(set(folders)) == 7


def test_a_forked_run_is_the_scripts_own_with_its_diff_and_no_preset(board):
    diff = edit("= 0.99 ", "= 0.5 ") + edit('"Hopper": dict(total_timesteps=1_000_000', '"CartPole": dict(clip_coef=9')
    folder = runs.finish(Variant("ppo", diff=diff), POLE, 100)
    main(ppo, *TINY.split(), "--gamma", 0.5, "--seed", 100, "--device", "cpu", "--run-dir", "direct")
    forked, direct = (common.load_checkpoint(run) for run in (folder, "direct"))
    assert forked["args"]["clip_coef"] == 0.2
    assert all(x.equal(direct["state"]["agent"][key]) for key, x in forked["state"]["agent"].items())


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ("mine", {"flags": "--gamma 0.5"}, "has no family"),
        ("ppo", {}, "Nothing differs"),
        ("ppo", {"diff": "missing.diff"}, "no diff at"),
        ("ppo", {"diff": "wrong.diff"}, "does not fit ppo.py"),
        ("ppo", {"flags": "--gamma 0.5", "only": ("pole", "poll")}, "called poll"),
        ("ppo", {"flags": "--gamma 0.5", "unseen": True, "only": ("pole",)}, "called pole"),
        ("ppo", {"without": "time-limit"}, "takes one of"),
        ("ppo", {"without": "annealing", "flags": "--gamma 0.5"}, "takes no --flags"),
    ],
)
def test_a_mistake_is_refused_before_any_run(script, settings, message, launched):
    Path("wrong.diff").write_text("@@\n-no such line\n")
    with refused(message):
        command.main(script, **settings)
    assert not launched


def test_a_diff_by_git_applies():
    diff = "--- a/x.py\n+++ b/x.py\n@@ -2,2 +2,2 @@ def f():\n b\n-c\n+d\n"
    assert patching.apply(diff, "a\nb\nc\n") == "a\nb\nd\n"


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_family_is_half_other_peoples_envs_and_its_flags_parse(family):
    scripts = {name(script): script for script in SCRIPTS}
    assert len(family.unseen) == 4 and len({task.name for task in family.tasks + family.unseen}) >= 15
    importlib.import_module("benchmarks.tasks")  # which registers them
    listed_here = [task.env_id.removeprefix(OURS) for task in family.tasks if task.env_id.startswith(OURS)]
    wrapped = {"base", "task"}  # the arguments that name an env of Gymnasium or of dm_control
    ours = [env_id for env_id in listed_here if wrapped.isdisjoint(gym.spec(env_id).kwargs)]
    assert len(ours) <= len(family.tasks) / 2
    for task in family.tasks + family.unseen:
        for script, *flags in filter(None, [shlex.split(task.start), [family.scripts[0], *shlex.split(task.flags)]]):
            common.parse(scripts[script].Args, {}, flags)


@pytest.mark.parametrize("script", DEPARTURES)
def test_each_departure_can_be_taken_out_of_todays_script(script):
    source = (ROOT / f"algos/{script}.py").read_text("utf-8")
    for departure in DEPARTURES[script]:
        changed = patching.patched_module(script, departure.diff)
        has_other_flags = common.parse(changed.Args, {}, shlex.split(departure.flags)) != changed.Args()
        has_other_code = runs.code_digest(patching.apply(departure.diff, source)) != runs.code_digest(source)
        assert (has_other_flags or has_other_code) != bool(departure.exempt), departure.name
        assert command.choose(command.tasks_of(script, unseen=False), [departure.affects])
