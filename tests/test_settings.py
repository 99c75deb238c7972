"""Flags: precedence, refusals, and what the user sees."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np
import pytest

from algos import a2c, gail, ppo, ppo_lstm, trpo, trpo_lstm
from benchmarks.experiments import BESIDE_SB3
from plainrl import common
from tests.helpers import SCRIPTS, each, flags, main, refused, shell, toy, train

IMPOSSIBLE = [
    ("num_envs", 0),
    ("num_steps", -1),
    ("gamma", 1.01),
    ("gae_lambda", float("nan")),
    ("learning_rate", 0),
    ("learning_rate", float("inf")),
    ("ent_coef", float("nan")),
    ("total_timesteps", -1),
    ("epochs", -1),
    ("buffer_size", 15),
    ("seed", -1),
    ("eval_episodes", -1),
    ("demo_subsample", 0),
    ("torch_threads", 0),
    ("device", "gpu"),
    ("device", "cuda"),
    ("env_kwargs", "{g: 1}"),
    ("env_kwargs", "[1]"),
    ("video", "film.avi"),
]


@each(SCRIPTS)
def test_impossible_values_are_refused_before_a_folder_is_made(script):
    for key, value in IMPOSSIBLE:
        if hasattr(script.Args, key):
            with refused("--" + key.replace("_", "-")):
                train(script, **{key: value}, demos="unread.npz", run_dir="run")
    if hasattr(script.Args, "total_timesteps"):
        with refused("--total-timesteps is 15"):
            train(script, total_timesteps=15, run_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("argv", "reason"),
    [
        (["--evaluate", "run", "--save-demos", "run/checkpoint.pt"], "exists"),
        (["--demos", "d", "--save-demos", "./d.npz"], "exists"),
        (["--init-from", ""], "empty"),
        (["--save-demos", "new.npz", "--eval-episodes", 0], "need --eval-episodes"),
    ],
)
def test_a_path_that_would_lose_something_is_refused_at_the_start(argv, reason):
    train(ppo, run_dir="run", save_demos="d.npz")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with refused(reason):
        main(gail, "--eval-episodes", 1, *argv)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before and not Path("runs").exists()


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    main(ppo, *flags(ppo), "--save-demos=~/d.npz", "--run-dir=~/expert")
    main(gail, *flags(gail, demos="~/d.npz"), "--init-from=~/expert", "--run-dir=~/r")
    assert main(gail, "--resume=~/r", "--total-timesteps", 48)[1]["steps"] == 48
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["d.npz", "expert", "r"]


def test_help_prints_on_a_console_without_greek_letters(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    status, out, err = shell(ppo, "--help", encoding="cp1252")
    assert (status, err) == (0, "") and "?, the discount" in out


def test_recurrent_trpo_refuses_mps_at_the_start():
    with refused("second derivative, which mps lacks"):
        train(trpo_lstm, device="mps")


def test_defaults_then_preset_then_run_then_flags():
    presets = {"Pendulum": {"gamma": 0.5, "gae_lambda": 0.5, "clip_coef": 0.5}}
    args = common.parse(ppo.Args, presets, ["--env-id", "gymnasium:Pendulum-v1", "--gamma", str(ppo.Args.gamma)])
    assert (args.gamma, args.gae_lambda, args.vf_coef) == (ppo.Args.gamma, 0.5, ppo.Args.vf_coef)
    train(ppo, env_id="Pendulum-v1", gamma=0.7, gae_lambda=0.7, run_dir="run", save_demos="d.npz")
    args = common.parse(ppo.Args, presets, ["--resume", "run", "--gamma", "0.9"])
    assert (args.env_id, args.gamma, args.gae_lambda, args.save_demos) == ("Pendulum-v1", 0.9, 0.7, None)


@each([a2c, ppo, trpo, gail, ppo_lstm, trpo_lstm])
def test_a_preset_is_a_run_length_and_at_most_two_settings_and_no_unseen_task_has_one(script):
    assert all(len(preset.keys() - {"total_timesteps"}) <= 2 for preset in script.PRESETS.values())
    assert not script.PRESETS.keys() & {common.env_name(flags.split()[1]) for flags in BESIDE_SB3.values()}


@each(SCRIPTS)
def test_presets_name_real_flags_and_every_flag_has_help(script, capsys):
    names = {field.name for field in dataclasses.fields(script.Args)}
    assert all(preset.keys() <= names for preset in script.PRESETS.values())
    with pytest.raises(SystemExit, match="0"):
        main(script, "--help")
    text = capsys.readouterr().out
    assert all("--" + name.replace("_", "-") in text for name in names) and "a Gymnasium id" in text
    assert re.search("--env-id.*--resume.*--video.*--learning-rate", text, re.DOTALL)


def test_a_run_that_was_not_scored_can_be():
    train(ppo, run_dir="run", eval_episodes=0)
    assert len(main(ppo, "--evaluate", "run")[1]["eval_returns"]) == 10


def test_an_id_stays_text_in_the_folder_name():
    main(ppo, *flags(ppo, env_id="tests.envs:some/Endless-v0", eval_episodes=0))
    (folder,) = os.listdir("runs")
    assert folder.startswith("tests.envs_some_Endless-v0__ppo__1__")


def test_a_notebooks_values_can_be_saved_and_loaded():
    train(ppo, run_dir=Path("run"), gamma=np.float64(0.9), num_steps=np.int64(8))
    assert common.load_checkpoint("run")["args"]["gamma"] == 0.9


def test_bad_input_is_one_message_and_status_2():
    status, out, err = shell(gail, "--gamma", "2")
    assert (status, out, err) == (2, "", "error: --gamma is 2.0; it must be from 0 to 1.\n")


def test_the_envs_own_exception_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError), common.report_errors():
        train(ppo, **toy("Faulty", fault="exception", at=12))
