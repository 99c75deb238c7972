"""A run's folder only ever gains, and no recording is lost."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from algos import ppo
from plainrl import common
from tests.helpers import (
    IMITATORS,
    OFF_POLICY,
    SCRIPTS,
    each,
    flags,
    main,
    record,
    refused,
    shell,
    total,
    toy,
    train,
)
from tests.simulators import simulator
from tests.test_runs import contents, stop_after
from tools import record as recorder
from tools.plot import plot

COUNTER = toy("Counter", length=1000, continuous=True)
OWN_HOPPER = """
import gymnasium
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
class Mine(HopperEnv):
    def __init__(self, render_mode=None):
        super().__init__(render_mode=render_mode, width=64, height=64)
gymnasium.register("Mine-v0", Mine)
"""


@each(SCRIPTS)
def test_a_finished_run_outlives_an_extension_that_is_stopped(script, monkeypatch):
    _, result = train(script, run_dir="run")
    finished = Path("run/checkpoint.pt").read_bytes()
    with stop_after(monkeypatch, 1):
        main(script, "--resume", "run", *total(script, 9))
    kept = Path(f"run/step-{result['steps']}.pt")
    assert kept.read_bytes() == finished != Path("run/checkpoint.pt").read_bytes()
    assert json.loads(kept.with_suffix(".json").read_text()) == result and not Path("run/result.json").exists()
    assert main(script, "--resume", kept, *total(script, 3))[1]["steps"] == 1.5 * result["steps"]


def test_a_run_is_kept_though_its_evaluation_was_cut_off_or_is_made_again():
    train(ppo, run_dir="run")
    first = Path("run/result.json").read_bytes()
    main(ppo, "--resume", "run", "--eval-episodes", 1)
    main(ppo, "--resume", "run", "--total-timesteps", 48)
    Path("run/result.json").unlink()
    second = Path("run/checkpoint.pt").read_bytes()
    main(ppo, "--resume", "run", "--total-timesteps", 64)
    assert Path("run/step-32.json").read_bytes() == first and Path("run/step-48.pt").read_bytes() == second


@pytest.mark.parametrize(
    "change",
    [
        ["--seed", 2],
        ["--learning-rate", 0.5],
        ["--env-id", "CartPole-v0"],
        ["--env-kwargs", '{"max_episode_steps": 3}'],
    ],
    ids=lambda change: change[0],
)
def test_a_resume_with_other_settings_leaves_the_first_run_as_it_was(change):
    train(ppo, eval_every=16, run_dir="run")
    before = contents("run")
    with refused("earlier run"):
        main(ppo, "--resume", "run", "--run-dir", "run", "--total-timesteps", 48, *change)
    main(ppo, "--resume", "run", "--total-timesteps", 48, *change)
    (folder,) = Path("runs").iterdir()
    assert contents("run") == before and common.load_checkpoint(folder / "best.pt")["step"] == 48


@each(IMITATORS)
def test_a_resume_refuses_changed_demonstrations_but_takes_moved_ones(script):
    shutil.copy(record(script), "d.npz")
    train(script, demos="d.npz", run_dir="run")
    shutil.copy("d.npz", "moved.npz")
    data = dict(np.load("d.npz"))
    data["observations"][-1, 0] += 0.01
    np.savez("d.npz", **data)
    with refused("demonstrations have changed"):
        main(script, "--resume", "run")
    main(script, "--resume", "run", "--demos", "moved.npz", *total(script, 3))
    assert not Path("runs").exists()


def test_a_backup_goes_on_in_a_new_folder():
    train(ppo, run_dir="run")
    shutil.copy("run/checkpoint.pt", "run/backup.pt")
    before = contents("run")
    assert main(ppo, "--resume", "run/backup.pt", "--total-timesteps", 48)[1]["steps"] == 48
    assert contents("run") == before and len(os.listdir("runs")) == 1


@each(OFF_POLICY)
def test_the_best_checkpoint_of_a_full_buffer_takes_only_true_rows_along(script):
    train(script, **COUNTER, buffer_size=16, total_timesteps=48, eval_every=16, eval_max_steps=2, run_dir="run")
    main(script, "--resume", "run/best.pt", "--total-timesteps", 64, "--run-dir", "new")
    seen = np.fromfile("new/replay.bin", np.float32).reshape(64, 6)[::2, 0]
    assert seen.tolist() == [*range(24), *range(8)]  # the episodes restart at a resume


@each(OFF_POLICY)
def test_the_best_checkpoint_still_resumes_after_a_kill_and_a_resume(script, monkeypatch):
    settings = COUNTER | {"eval_every": 16, "eval_max_steps": 2, "total_timesteps": 96, "run_dir": "run"}
    updates = script.count_updates
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script, "count_updates", lambda before, after, args: updates(before, after, args) // (after < 80))
        train(script, **settings)
    shutil.copy("run/best.pt", "run/then.pt")
    rows = Path("run/replay.bin").read_bytes()[: 64 * 24]
    main(script, "--resume", "run", "--total-timesteps", 80)
    main(script, "--resume", "run/then.pt", "--run-dir", "new")
    assert Path("new/replay.bin").read_bytes().startswith(rows)


def test_a_reader_that_holds_the_checkpoint_open_only_delays_the_run(monkeypatch):
    """As on Windows, where a file that is open cannot be replaced."""
    replace, tries = os.replace, []

    def busy_at_first(*paths):
        tries.append(1)
        if len(tries) < 3:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy_at_first)
    assert train(ppo, run_dir="run")[1]["steps"] == common.load_checkpoint("run")["step"] == 32


@pytest.mark.parametrize("output", [{"save_demos": "old.npz"}, {"video": "old.gif"}])
def test_a_recording_is_replaced_only_with_overwrite(output, monkeypatch):
    (path,) = map(Path, output.values())
    settings = simulator("Painter") | output
    update = ppo.update
    with monkeypatch.context() as patch, refused("--overwrite"):  # another program writes it during the run
        patch.setattr(ppo, "update", lambda *given: path.write_text("precious") and update(*given))
        train(ppo, **settings)
    with refused("--overwrite"):
        train(ppo, **settings, run_dir="run")
    assert path.read_text() == "precious" and not Path("run").exists()
    train(ppo, **settings, overwrite=True)
    assert path.read_bytes().startswith((b"PK", b"GIF"))


def test_a_second_recorder_cannot_take_the_first_ones_file():
    def start_another(_):
        with refused("Another recorder"):
            recorder.record(lambda _: 0, "d.npz", **toy("Counter"))
        return 1

    recorder.record(start_another, "d.npz", episodes=1, **toy("Counter"))
    assert np.load("d.npz")["actions"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_killed_recorder_leaves_its_finished_episodes():
    source = "import itertools, signal\nsteps = itertools.count(1)\n"
    source += "def act(obs):\n    if next(steps) == 11:\n        signal.raise_signal(signal.SIGKILL)\n    return 1\n"
    Path("mine.py").write_text(source)
    assert (
        shell(recorder, "d.npz", "--env-id", "tests.envs:Counter-v0", "--controller", "mine:act")[0] == -signal.SIGKILL
    )
    assert np.load("d.npz")["terminations"].tolist() == [False, False, True] * 3


@pytest.mark.parametrize("sign", "=+-@")
def test_a_name_in_a_csv_is_never_a_formula(sign):
    train(ppo, **toy("Counter"), run_dir="run")
    result = json.loads(Path("run/result.json").read_text())
    result["identity"] |= {"script": f"{sign}a.py", "env_id": f"{sign}b"}
    Path("run/result.json").write_text(json.dumps(result))
    plot(["run"], output="curves.csv")
    assert list(csv.reader(Path("curves.csv").read_text().splitlines()))[1][:2] == [f"'{sign}b", f"'{sign}a.py"]


@pytest.mark.slow
def test_a_mujoco_env_that_takes_no_camera_is_filmed():
    Path("mine.py").write_text(OWN_HOPPER)
    status, _, err = shell(ppo, *flags(ppo, env_id="mine:Mine-v0", video="film.gif", eval_episodes=1))
    assert (status, err) == (0, "") and Path("film.gif").stat().st_size > 1000
