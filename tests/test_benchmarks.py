"""The sweep, and the figures that the docs take from it."""

import importlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from algos import a2c, ppo, ppo_lstm, sac, trpo
from benchmarks import hopper_demos, patching, report, sb3_ppo, sb3_sac, sooner, speed, staleness, stopwatch, sweep
from benchmarks.experiments import EXPERIMENTS, Experiment
from tests.helpers import ROOT, copy_of_the_project, each, tiny


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_committed_results(page):
    text = page.read_text("utf-8")
    assert report.fill(text) == text, "run python -m benchmarks.report"


def test_a_row_has_its_baseline_beside_it_and_a_partial_sweep_has_no_mean(monkeypatch):
    monkeypatch.setattr(report, "RESULTS", Path())
    monkeypatch.setattr(report, "random_return", lambda env_id: 10)
    for name in ("x", "x-cloning"):
        monkeypatch.setitem(report.EXPERIMENTS, name, Experiment("gail --env-id X", "normalised", seeds=(1, 2)))
    for job, score, end in [
        ("x-cloning__1", 20, "Not measured: `x`, `x-cloning`."),
        ("x-cloning__2", 40, "Not measured: `x`."),
        ("x__1", 60, "Not measured: `x`."),
        ("x__2", 110, "| **0.750** (0.500, 1.000) | **0.200** (0.100, 0.300) |"),
    ]:
        result = {"return": score, "expert_return": 110, "steps": 1}
        Path(f"{job}.json").write_text(json.dumps(result | {"identity": staleness.identity(report.EXPERIMENTS["x"])}))
        assert report.scores("x").endswith(end)
    assert report.fill("| <!-- headline x -->old<!-- end --> |").count("-->**0.750** normalised on X<!--") == 1
    stated = report.EXPERIMENTS["x"]._replace(expert_return=210)
    assert report.score(stated, {"return": 60, "expert_return": None}) == 0.25


@pytest.mark.parametrize(
    ("old", "new", "mark"),
    [
        ("# γ, the discount", "# gamma", ""),
        ("Proximal Policy", "The Proximal Policy", ""),
        ("import math\n", "import math\n\n\n", ""),
        ("common.Fraction = 0.99", "common.Fraction = 0.98", "†"),
        ("            history.append(stats)", "        history.append(stats)", "†"),
    ],
)
def test_a_figure_is_marked_once_its_script_changes_in_more_than_its_prose(old, new, mark, monkeypatch):
    experiments = {"x": Experiment("ppo", seeds=(1,)), "y": Experiment("a2c --init-from %x", seeds=(1,))}
    monkeypatch.setattr(report, "EXPERIMENTS", experiments)
    monkeypatch.setattr(report, "RESULTS", Path())
    for name, experiment in experiments.items():
        Path(f"{name}__1.json").write_text(json.dumps({"return": 500, "identity": staleness.identity(experiment)}))
    shutil.copytree(ROOT / "algos", "algos", ignore=shutil.ignore_patterns("demos"))
    source = Path("algos/ppo.py").read_text("utf-8")
    assert old in source
    Path("algos/ppo.py").write_text(source.replace(old, new), "utf-8")
    monkeypatch.setattr(staleness, "ROOT", Path())
    assert report.mean("x") == report.mean("y") == f"500{mark}"
    experiments["x"] = Experiment("ppo --gamma 0.5", seeds=(1,))
    assert report.mean("x") == "500†"


@pytest.mark.slow
def test_the_peers_sac_is_scored_on_the_actions_that_it_would_take_itself():
    pytest.importorskip("stable_baselines3")
    peer, result = sb3_ppo.train(sb3_sac.Args("Pendulum-v1", total_timesteps=110, eval_episodes=1), sb3_sac.Peer)
    env, total = gym.make("Pendulum-v1"), 0
    obs, _ = env.reset(seed=int(np.random.SeedSequence([1, 1]).generate_state(1)[0]))
    for _ in range(200):
        obs, reward, *_ = env.step(peer.model.predict(obs, deterministic=True)[0])
        total += reward
    assert result["steps"] == 110 and result["eval_returns"] == [pytest.approx(total, rel=1e-5)]


def test_each_rows_command_parses_and_the_page_says_where_its_inputs_come_from():
    page = "".join((ROOT / path).read_text("utf-8") for path in ("docs/benchmarks.md", "benchmarks/checks.md"))
    commands = re.findall(r"^\| `python (algos/\w+)\.py (.*?)`", page, re.MULTILINE)
    prose = re.sub(r"^\|.*", "", page, flags=re.MULTILINE)
    assert commands
    for path, flags in commands:
        script = importlib.import_module(path.replace("/", "."))
        known = {f"--{key.replace('_', '-')}" for key in vars(script.Args())}
        assert set(re.findall(r"--\S+", flags)) <= known and not re.search("[@%]", flags)
        assert all(re.search(rf"[ `]{file}", prose) for file in re.findall(r"--demos (\S+)", flags))
        assert all(f"--run-dir {run} " in page for run in re.findall(r"--init-from (\S+)", flags))


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"),
    [
        ((1, 2, -3), (6, 10, -50), "| 5.0 |"),  # a negative time did not reach the goal
        ((1, 2, -3), (6, -7, -8), "| over 3.5 |"),
        ((1, -2, -3), (6, 10, 50), "| 0.0 |"),
        ((1, -2, -3), (6, -7, -8), "| unknown |"),
    ],
)
def test_a_run_that_missed_the_goal_never_counts_in_our_favour(ours, theirs, ratio, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", Path())
    runs = [[{"seconds": abs(x), "reached": x > 0, "best": 9} for x in side] for side in (ours, theirs)]
    result = dict(zip(("ours", "theirs"), runs))
    Path("sooner-ppo.json").write_text(json.dumps(result | {"script": staleness.script_digest("a2c")}))
    assert report.sooner().splitlines()[2].endswith("† |") and report.seconds("ppo", "ours").endswith("†")
    Path("sooner-ppo.json").write_text(json.dumps(result | {"script": staleness.script_digest("ppo")}))
    assert report.sooner().splitlines()[2].endswith(ratio)
    assert report.seconds("ppo", "theirs") == ("over 7" if theirs[1] < 0 else "10")


@pytest.mark.parametrize(
    ("file", "script", "figures", "cell"),
    [
        ("resources-peak", "gail", {"megabytes": 300}, "300"),
        ("resources-ppo_lstm", "ppo_lstm", {"steps": 9, "megabytes": [200, 250, 300]}, "200, 300"),
        ("fisher", "trpo", {"milliseconds": {"X": [6, 4]}}, "6, 4"),
    ],
)
def test_time_and_memory_are_marked_once_their_script_has_changed(file, script, figures, cell, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", Path())
    Path(f"{file}.json").write_text(json.dumps(figures | {"script": staleness.script_digest(script)}))
    assert f"| {cell} |" in report.resources()
    Path(f"{file}.json").write_text(json.dumps(figures | {"script": staleness.script_digest("a2c")}))
    assert f"| {cell}† |" in report.resources()


def test_the_sampled_return_is_read_at_nine_tenths_of_the_run(monkeypatch):
    result = {"steps": 1000, "curve": [[800, 1], [890, 2], [950, 3], [1000, 4]]}
    monkeypatch.setattr(report, "load", lambda name: [result])
    assert report.sampled_by_seed("ppo-hopper") == [2]


def test_a_ratio_sets_like_actions_beside_like(monkeypatch):
    sources = [("A", "most likely actions", (1, 2, 4, None, -5)), ("B", "sampled actions", (2, 1, 1, 8, 10))]
    monkeypatch.setattr(report, "PUBLISHED", {"x": sources})
    monkeypatch.setattr(report, "by_seed", lambda name: [3, 5])
    monkeypatch.setattr(report, "sampled_by_seed", lambda name: [1, 3])
    most_likely, sampled = report.ratios().splitlines()[2:]
    assert most_likely.startswith("| X | A | most likely | 4.00 | 2.00 | 1.00 |  |  | 2.04 (")
    assert sampled.startswith("| X | B | sampled | 1.00 | 2.00 | 2.00 | 0.25 | 0.20 | ")


@pytest.mark.slow
def test_the_peer_is_scored_on_the_actions_that_it_would_take_itself():
    pytest.importorskip("stable_baselines3")
    peer, result = sb3_ppo.train(sb3_ppo.Args("Pendulum-v1", total_timesteps=1, eval_episodes=1))
    env, total = gym.make("Pendulum-v1"), 0
    obs, _ = env.reset(seed=int(np.random.SeedSequence([1, 1]).generate_state(1)[0]))
    for _ in range(200):
        obs, reward, *_ = env.step(peer.model.predict(peer.envs.normalize_obs(obs), deterministic=True)[0])
        total += reward
    assert result["steps"] == 2048 and result["eval_returns"] == [pytest.approx(total, rel=1e-6)]


def test_a_humanoids_distance_is_where_the_simulator_says_it_got_to():
    env, steps, distances = gym.make("Humanoid-v4"), [], []
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        body = env.unwrapped
        body.set_state(body.data.qpos, body.data.qvel + 3 * np.eye(23)[0])  # a push forward
        start, ended = np.average(body.data.xipos[:, 0], weights=body.model.body_mass), False
        while not ended:
            action = env.action_space.sample()
            _, reward, ended, _, info = env.step(action)
            steps.append((action, reward, ended, False))
        distances.append(info["x_position"] - start)
    np.savez("d.npz", **dict(zip(("actions", "rewards", "terminations", "truncations"), zip(*steps))))
    assert min(distances) > 0.3 and sweep.humanoid_distance(Path("d.npz")) == pytest.approx(np.mean(distances), 1e-4)


def test_the_distance_that_seals_shows_is_recovered_from_the_rewards():
    env = gym.make("Hopper-v4", **json.loads(stopwatch.SEALS))
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(10):  # too few for a fall
        action = env.action_space.sample()
        next_obs, reward, *_ = env.step(action)
        steps.append((obs, action, reward))
        obs = next_obs
    shown, actions, rewards = (np.array([column]) for column in zip(*steps))
    shown[..., 0] -= shown[0, 0, 0]  # an episode starts within 5 mm of 0
    np.testing.assert_allclose(hopper_demos.with_distance(shown[..., 1:], actions, rewards), shown, atol=1e-7)


def test_a_races_ratio_agrees_with_its_rates_and_its_range_is_over_the_turns(monkeypatch):
    monkeypatch.setattr(report, "RESULTS", Path())
    monkeypatch.setattr(speed, "RESULTS", Path())
    result = {"script": staleness.script_digest("ppo"), "rates": [[300, 100], [400, 400], [900, 450]]}
    Path("speed-bare.json").write_text(json.dumps(result))
    assert report.speed().splitlines()[2].endswith("| 400, 400 | **1.00** (1.00 to 3.00) |")
    Path("speed-bare.json").write_text(json.dumps(result | {"script": "another"}))
    assert report.speed().splitlines()[2].endswith("| **1.00** (1.00 to 3.00)† |")


def test_the_stopwatch_times_only_training_and_stops_at_the_goal(monkeypatch):
    clock = [0]
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def act(obs):  # it learns to balance in the third round
        clock[0] += 1000
        return int(steps >= 30 and obs[2] + obs[3] > 0)

    with (watch := stopwatch.Stopwatch(100, 60, "{}", "CartPole-v1", every=10)):
        for steps in range(10, 100, 10):
            clock[0] += 7
            watch.check(steps, act)
    assert [watch.result[key] for key in ("reached", "steps", "seconds")] == [True, 30, 14]


@pytest.mark.slow
def test_both_sides_of_a_contest_stop_at_the_first_scoring_that_reaches_the_goal():
    pytest.importorskip("stable_baselines3")
    for result in (sooner.ours("ppo", 10, 1), sooner.stable_baselines(10, 1000, 1)):
        assert result["reached"] and result["steps"] == 8192 and result["best"] >= 10


def test_every_experiments_flags_and_diff_fit_its_script():
    for experiment in EXPERIMENTS.values():
        script, *argv = shlex.split(experiment.command)
        module = importlib.import_module(script if "." in script else f"algos.{script}")
        flags = {word[2:].removeprefix("no-").replace("-", "_") for word in argv if word.startswith("--")}
        assert flags <= vars(module.Args()).keys()
        source = Path(module.__file__).read_text()
        assert (patching.apply(experiment.diff, source) != source) == bool(experiment.diff)


def test_a_hunk_must_match_whole_lines_exactly_once():
    assert patching.apply("@@\n a\n-b\n+c\n+d\n", "\nb\na\nb\nab\n") == "\nb\na\nc\nd\nab\n"
    for text in ("\nab\n", "\nb\na\nb\n"):
        with pytest.raises(ValueError, match="not once"):
            patching.apply("@@\n-b\n+c\n", text)


def sweep_of(monkeypatch, **commands):
    tiny = "--num-envs 1 --num-steps 64 --total-timesteps 128"
    experiments = {name: Experiment(f"ppo {tiny} {x}", episodes=2, seeds=(1,)) for name, x in commands.items()}
    monkeypatch.setattr(sweep, "EXPERIMENTS", experiments)
    monkeypatch.setattr(sweep, "RUNS", Path("runs").resolve())
    monkeypatch.setattr(sweep, "RESULTS", Path("results").resolve())


SLOW_RECORDER = """
import pathlib, sys, time
from benchmarks import scripted, sweep
def record(name, path):
    with path.open("a") as file:
        time.sleep(3)
        file.write("whole")
scripted.record, sweep.RUNS = record, pathlib.Path(sys.argv[1])
print(pathlib.Path(sweep.resolve("@fall", 1)).read_text())
"""


@pytest.mark.slow
def test_workers_that_share_a_clone_record_an_expert_once_and_read_it_whole():
    command = [sys.executable, "-c", SLOW_RECORDER, os.getcwd()]
    workers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [worker.communicate()[0] for worker in workers] == ["whole\n"] * 2


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_skips_what_is_done(monkeypatch, capsys):
    sweep_of(monkeypatch, next="--init-from %good", bad="--gamma 2", good="")
    with pytest.raises(SystemExit, match="1"):
        sweep.main()
    assert len(os.listdir("runs/good__1")) == 1
    assert (
        sorted(os.listdir("results")) == ["good__1.json", "next__1.json"] and "--gamma is 2" in capsys.readouterr().err
    )
    path = Path("results/good__1.json")
    assert [step for step, _ in json.loads(path.read_text())["curve"]] == [64, 128]
    result = json.loads(path.read_text()) | {"return": "kept"}
    for changes, is_kept in [({}, True), ({"identity": None}, False)]:
        path.write_text(json.dumps(result | changes))
        with pytest.raises(SystemExit, match="0"):
            sweep.main(only="good")
        assert (json.loads(path.read_text())["return"] == "kept") == is_kept


STOP_IN_THE_FIRST_ROUND = """@@ train
                 run.end_round(metrics)
+                run.stop.number = 15 if step == 0 else None
"""


@pytest.mark.slow
def test_a_sweep_runs_a_peer(monkeypatch):
    pytest.importorskip("stable_baselines3")
    sweep_of(monkeypatch)
    peer = sweep.Experiment("benchmarks.sb3_ppo --env-id CartPole-v1 --total-timesteps 1", episodes=1)
    assert sweep.measure("peer", peer, 1)["steps"] == 2048


@pytest.mark.slow
def test_a_sweep_resumes_a_stopped_run_but_not_a_finished_or_changed_one(monkeypatch):
    sweep_of(monkeypatch, x="--gamma 0.5")
    experiment = sweep.EXPERIMENTS["x"]._replace(diff=STOP_IN_THE_FIRST_ROUND)
    changed = experiment._replace(command=experiment.command.replace("0.5", "0.6"))
    for new in (experiment, changed):
        with pytest.raises(RuntimeError, match="Stopped"):
            sweep.measure("x", new, 7)
    record = sweep.measure("x", experiment, 7)
    assert record["resumed"] and [step for step, _ in record["curve"]] == [64, 128]
    (result,) = (json.loads(path.read_text()) for path in Path("runs/x__7").glob("*/result.json"))
    assert (result["seed"], result["args"]["gamma"]) == (7, 0.5)
    with pytest.raises(RuntimeError, match="Stopped"):
        sweep.measure("x", experiment, 7)
    assert len(os.listdir("runs/x__7")) == 3


@pytest.mark.slow
def test_a_cluster_returns_every_result_though_a_worker_is_killed(monkeypatch):
    distributed = pytest.importorskip("distributed")
    sweep_of(monkeypatch, a="", b="", c="")
    workers, local = [], {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}

    def kill_the_first_once_it_is_running():
        while not list(Path("0").glob("runs/benchmarks/*/*/output.txt")) and workers[0].poll() is None:
            time.sleep(0.05)
        os.killpg(workers[0].pid, signal.SIGKILL)

    with distributed.LocalCluster(n_workers=0, protocol="tcp", **local) as cluster, ThreadPoolExecutor() as threads:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--nthreads", "1", "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        try:
            for clone in "01":  # each worker has a copy of the project, and shares no folder
                workers.append(subprocess.Popen(command, cwd=copy_of_the_project(clone), start_new_session=True))
            cluster.wait_for_workers(2, timeout=120)
            killed = threads.submit(kill_the_first_once_it_is_running)
            with pytest.raises(SystemExit, match="0"):
                sweep.main(scheduler=cluster.scheduler_address)
            assert killed.done() and workers[0].wait() == -9
        finally:
            for worker in workers:
                worker.kill(), worker.wait()
    assert [json.loads(Path(f"results/{name}__1.json").read_text())["steps"] for name in "abc"] == [128] * 3
    assert len(list(Path("1").glob("runs/benchmarks/*/*/result.json"))) == 3 and not Path("runs").exists()


@pytest.mark.slow
@each([a2c, trpo, ppo, ppo_lstm, sac])
def test_a_peer_takes_as_many_steps_and_updates_as_we_do(script, monkeypatch):
    pytest.importorskip("sb3_contrib")
    args, updates, step = script.Args(**tiny(script, env_id="Pendulum-v1", update_ratio=0.5)), [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *x: updates.append(1) or step(*x))
    script.train(args)
    # For each of its critic's steps, the peer's SAC takes two more, for the policy and α. Ours takes one for both.
    ours = len(updates) * (1.5 if script is sac else 1)
    updates.clear()
    assert speed.make_peer(script, args).learn(32).num_timesteps == 32 and len(updates) == ours
