"""Curves are read whole, grouped by their settings and pooled as the docs say."""

import csv
import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from algos import a2c, ppo
from plainrl import support
from tests.helpers import curve, edited, main, refused, shell, toy, train
from tests.test_runs import stop_after
from tools import plot as tool
from tools.plot import draw, plot, pool

SHORT = np.array([[10, 1], [30, 5]])
LONG = np.array([[20, 1], [30, 1], [40, 7]])


def run(folder, script=ppo, **settings):
    train(script, run_dir=folder, eval_episodes=0, **(toy("Spaces") | settings))
    return folder


def rows(runs, **options):
    plot(runs, output="curves.csv", **options)
    with open("curves.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def column(table, name):
    return [float(row[name]) for row in table]


def groups(runs, **options):
    return {(row["env"], row["group"]): int(row["runs"]) for row in rows(runs, **options)}


def test_a_run_counts_only_where_it_has_been():
    band = pool([SHORT, LONG])
    assert band.steps.tolist() == [10, 20, 30, 40]
    assert band.mean.tolist() == [1, 2, 3, 7]
    assert band.min.tolist() == [1, 1, 1, 7]
    assert band.max.tolist() == [1, 3, 5, 7]
    assert band.runs.tolist() == [1, 2, 2, 1]
    assert band.high == pytest.approx([np.nan, 2 + 12.706, 3 + 2 * 12.706, np.nan], abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("tag", ["charts/episodic_return", "losses/value_loss"])
def test_seeds_are_pooled(tag):
    runs = [run(f"seed{seed}", seed=seed) for seed in (1, 2, 3)]
    values = np.array([[value for _, value in curve(folder, tag)] for folder in runs])
    table = rows([*runs, "seed1/checkpoint.pt"], tag=tag)  # a run that is named twice counts once
    assert [(row["group"], row["step"], row["runs"]) for row in table] == [("ppo.py", "16", "3"), ("ppo.py", "32", "3")]
    for name, expected in [("mean", values.mean(0)), ("min", values.min(0)), ("max", values.max(0))]:
        assert column(table, name) == pytest.approx(expected)


def test_runs_that_differ_are_told_apart_by_their_labels():
    runs = [run("a", gamma=1), run("b", gamma=1.0, seed=2), run("c", gamma=0.5, seed=3)]
    runs += [run("d", a2c), run("e", **toy("Counter"))]
    spaces = "tests.envs:Spaces-v0"
    others = {(spaces, "a2c.py"): 1, ("tests.envs:Counter-v0", "ppo.py"): 1}
    assert groups(runs) == {(spaces, "ppo.py gamma=1"): 2, (spaces, "ppo.py gamma=0.5"): 1} | others
    assert groups(runs, ignore=("gamma",)) == {(spaces, "ppo.py"): 3} | others


def test_runs_of_other_code_are_other_groups_though_the_file_is_the_same():
    tanh = [run(f"tanh{seed}", edited(ppo, lambda text: text), seed=seed) for seed in (1, 2)]
    relu = run("relu", edited(ppo, lambda text: text.replace("nn.Tanh()", "nn.ReLU()")))
    found = groups([*tanh, relu])
    assert list(found.values()) == [2, 1] and all(label.startswith("idea.py@") for _, label in found)
    named = groups([*tanh, relu], labels=("tanh", "=ReLU"))
    assert [(label, count) for (_, label), count in named.items()] == [("tanh", 2), ("'=ReLU", 1)]
    with refused("--labels needs"):
        groups([*tanh, relu], labels=("tanh",))


def test_the_band_is_the_interval_of_the_mean_and_not_the_range():
    band = pool([np.array([[1, score]]) for score in (0, 0, 0, 0, 5)])  # the standard error is 1
    assert (band.low[0], band.high[0], band.max[0]) == pytest.approx((1 - 2.776, 1 + 2.776, 5), abs=1e-3)


def test_an_unfinished_run_is_a_seed_but_a_repeated_one_is_not(monkeypatch):
    runs = [run("a"), run("again")]
    for folder, seed in [("begun", 1), ("stopped", 2)]:
        with monkeypatch.context() as patch, stop_after(patch, 1):
            run(folder, seed=seed)
    table = rows(["begun", *runs, "stopped"], tag="losses/value_loss")
    assert [(row["group"], row["runs"], row["low"] == "") for row in table] == [
        ("ppo.py", "2", False),
        ("ppo.py", "1", True),
    ]


def test_runs_from_two_checkpoints_of_one_run_are_two_variants(monkeypatch):
    with monkeypatch.context() as patch, stop_after(patch, 1):
        run("first")
    shutil.copy("first/checkpoint.pt", "early.pt")
    main(ppo, "--resume", "first")
    found = groups([run("a", init_from="early.pt"), run("b", init_from="first", seed=2)])
    assert [label for _, label in found] == [f"ppo.py init-from=(ppo.py steps={step})" for step in (16, 32)]


def test_a_resumed_run_is_one_curve_without_the_points_that_were_lost():
    shutil.copy(Path(run("run", a2c, learning_rate=1e-3), "checkpoint.pt"), "at_32.pt")
    main(a2c, "--resume", "run", "--total-timesteps", 96)
    shutil.copy("at_32.pt", "run/checkpoint.pt")  # as if it had been killed before its next checkpoint
    main(a2c, "--resume", "run", "--total-timesteps", 64)
    table = rows(["run"], tag="charts/learning_rate")
    assert column(table, "step") == [16, 32, 48, 64]
    assert column(table, "mean") == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    smooth = rows(["run"], tag="charts/learning_rate", smooth=2)
    assert column(smooth, "mean") == pytest.approx([1e-3, 7.5e-4, 5e-4, 3.75e-4])


@pytest.mark.parametrize("cut", [0, 1, 5, 30])
def test_curves_are_read_as_tensorboard_reads_them_even_while_being_written(cut):
    train(ppo, run_dir="run")
    (file,) = Path("run").glob("events.*")
    file.write_bytes(file.read_bytes()[: -cut or None])
    theirs = EventAccumulator("run").Reload()
    expected = {tag: {x.step: x.value for x in theirs.Scalars(tag)} for tag in theirs.Tags()["scalars"]}
    assert len(expected) > 5 and support.study.curves.read(Path("run")) == expected


def test_a_run_without_the_tag_is_left_out_with_a_note(capsys):
    assert list(groups([run("trained"), run("untrained", total_timesteps=0)]).values()) == [1]
    assert "untrained" in capsys.readouterr().err


def test_bad_input_is_refused(monkeypatch):
    shutil.copy(Path(run("runs/a"), "checkpoint.pt"), "runs/a/best.pt")
    cases = [
        ([], {}, "at least one"),
        (["absent"], {}, "no run at"),
        (["runs"], {}, "no curves in"),
        (["runs/a/script-copy.py"], {}, "no curves in"),
        (["runs/a/best.pt"], {}, "no curves of its own"),
        (["runs/a"], {"tag": "return"}, "They have: .*charts/episodic_return"),
        (["runs/a"], {"smooth": 0}, "--smooth"),
        (["runs/a"], {"ignore": ("gama",)}, "gama"),
        (["runs/a"], {"output": "runs/a/checkpoint.pt"}, "must end in"),
    ]
    for runs, options, message in cases:
        with refused(message):
            plot(runs, **{"output": "curves.csv"} | options)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with refused("pip install matplotlib"):
        plot(["runs/a"])


def test_the_picture_shows_the_pooled_curves():
    pytest.importorskip("matplotlib")
    figure = draw({"one": {"a": [SHORT], "b": [SHORT, LONG]}, "two": {"b": [LONG[:1]]}}, "return")
    one, two = figure.axes
    assert (two.get_xlabel(), two.get_ylabel()) == ("step", "return")
    *_, dotted, solid = one.lines
    assert dotted.get_xydata().tolist() == [[10, 1], [20, 2], [30, 3], [40, 7]]
    assert solid.get_xydata().tolist() == [[20, 2], [30, 3]]
    corners = one.collections[1].get_paths()[0].vertices.round()
    assert set(map(tuple, corners)) == {(20, -11), (20, 15), (30, -22), (30, 28)}
    assert one.get_ylim() == pytest.approx((1, 7), abs=0.5)  # the runs' range
    assert two.lines[-1].get_color() == solid.get_color() != one.lines[0].get_color()
    assert two.lines[-1].get_marker() == "o"
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize(("file", "start"), [("new/x.png", b"\x89PNG"), ("x.svg", b"<?xml"), ("x.pdf", b"%PDF")])
def test_the_command(file, start):
    pytest.importorskip("matplotlib")
    status, out, err = shell(tool, run("a"), run("b", seed=2), "--output", file)
    assert (status, err) == (0, "") and "ppo.py: 2 runs" in out
    assert Path(file).read_bytes().startswith(start)
