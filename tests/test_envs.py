"""Other people's envs: finding, stepping, seeding, evaluating and filming them."""

import json
import os
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from plainrl.support import cores
from plainrl.support.study import jobs

from algos import ppo
from plainrl import common
from tests.helpers import build, flags, play, refused, shell, toy, train, weights

FAR_HOPPER = """
import gymnasium
def make(**kwargs):
    env = gymnasium.make("Hopper-v5", **kwargs).unwrapped
    env.init_qpos[0] = 10
    return env
gymnasium.register("Far-v0", make)
"""


def test_async_workers_give_the_same_transitions():
    torch.set_num_threads(2)
    torch.ones(500, 500) @ torch.ones(500, 500)  # starts the threads that make a forked worker hang
    agent, envs, _ = build(ppo, **toy("Counter"), num_envs=1, vector="async")
    rollout = play(ppo, agent, envs, 6)
    envs.close()
    assert rollout.obs.flatten().tolist() == [0, 1, 2, 0, 1, 2] and envs.episodes == [(3, 3, None)] * 2
    assert rollout.next_obs.flatten().tolist() == [1, 2, 3, 1, 2, 3]
    agents = [train(ppo, **toy("Spaces", obs="nested"), vector=vector)[0] for vector in ("sync", "async")]
    assert weights(agents[0]).equal(weights(agents[1]))


@pytest.mark.slow
@pytest.mark.parametrize(("env_id", "limit"), [("CartPole-v1", 12), ("Hopper-v4", 20)])
def test_envpool_gives_gymnasiums_transitions_and_endings(env_id, limit):
    pytest.importorskip("envpool")
    kwargs = {"max_episode_steps": limit} | ({"reset_noise_scale": 0.0} if env_id == "Hopper-v4" else {})
    settings = {"env_id": env_id, "env_kwargs": json.dumps(kwargs), "num_envs": 3, "vector": "envpool"}
    agent, envs, args = build(ppo, **settings, init_log_std=0)
    rollout, solo, lengths = play(ppo, agent, envs, 100), common.make_env(args), []
    assert rollout.terminated.any() and rollout.truncated.any()
    for i in range(3):
        length = 0
        for obs, action, next_obs, *expected in zip(*(x[:, i].numpy() for x in rollout)):
            if length == 0:  # the two draw other starts: Hopper's noise is off, and CartPole is given EnvPool's
                solo.reset()
                solo.unwrapped.state = obs.astype(float)
                assert env_id == "Hopper-v4" or abs(obs).max() <= 0.05
            seen, *found, _ = solo.step(solo.to_env(action[None])[0])
            assert seen == pytest.approx(next_obs, abs=1e-4) and found == pytest.approx(expected, abs=1e-4)
            lengths += [length + 1] * any(found[1:])
            length = 0 if any(found[1:]) else length + 1
    assert sorted(lengths) == sorted(length for _, length, _ in envs.episodes)
    runs = [weights(train(ppo, env_id=env_id, vector="envpool", seed=seed)[0]) for seed in (1, 1, 2)]
    assert runs[0].equal(runs[1]) and not runs[0].equal(runs[2])


@pytest.mark.parametrize("vector", ["sync", pytest.param("async", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_env_from_the_users_folder(vector):
    Path("my_envs.py").write_text("import gymnasium\ngymnasium.register('Thing-v0', 'tests.envs:Counter')")
    argv = flags(ppo, env_id="my_envs:Thing-v0", env_kwargs='{"length": 5}', vector=vector)
    status, out, err = shell(ppo, *argv)
    assert (status, err) == (0, "") and "Return over 2 episodes: 5 " in out


def test_neighbouring_seeds_and_evaluation_share_no_stream():
    firsts = []
    for seed in (0, 1):
        firsts += build(ppo, **toy("Match"), seed=seed, num_envs=4)[1].obs.ravel().tolist()
        train(ppo, **toy("Match"), seed=seed, total_timesteps=0, eval_episodes=4, save_demos="d.npz", overwrite=True)
        firsts += np.load("d.npz")["observations"].ravel().tolist()
    assert len(set(firsts)) == 16


def test_evaluation_does_not_favour_short_episodes():
    _, result = train(ppo, **toy("Uneven"), total_timesteps=0, eval_episodes=200, num_envs=8)
    assert np.mean(result["eval_returns"]) == pytest.approx(20.5, abs=4)


def test_an_endless_episode_is_cut_with_a_notice(capsys):
    _, result = train(ppo, env_id="tests.envs:some/Endless-v0", eval_max_steps=20, save_demos="d.npz")
    assert result["eval_lengths"] == [20, 20] and "--eval-max-steps" in capsys.readouterr().err
    assert np.flatnonzero(np.load("d.npz")["truncations"]).tolist() == [19, 39]


def test_recorded_observations_survive_an_env_that_reuses_its_array():
    train(ppo, **toy("Counter"), save_demos="d.npz")
    assert np.load("d.npz")["observations"].ravel().tolist() == [0, 1, 2, 0, 1, 2]


def test_copies_that_disturb_each_other_get_a_process_each(capsys):
    _, envs, _ = build(ppo, **toy("SharedCanvas"))
    first = envs.obs
    frames = envs.step(np.zeros((2, 1), int))[0]
    envs.close()
    assert (frames == first).all() and (frames[0] != frames[1]).any() and "disturb" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env_id": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env_id": "no_such_module:Thing-v0"}, "no_such_module"),
        ({"env_id": "Unknown/Breakout-v5"}, "module:ID to import a module first"),
        ({"env_kwargs": '{"gravity": 1}'}, "gravity"),
        ({"env_id": "benchmarks.tasks:MemoryS9-v0"}, r'pip install "\.\[memory\]"'),
        (toy("Toy") | {"vector": "envpool"}, "pip install envpool"),
        (toy("Toy") | {"video": "film.gif"}, "render_mode"),
    ],
)
def test_an_env_that_cannot_be_made_gets_a_useful_message(settings, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with refused(reason):
        train(ppo, **settings)


def test_a_video_shows_the_evaluation():
    _, result = train(ppo, video="film.gif", eval_episodes=1)
    frames = iio.imread("film.gif")
    assert 1 < len(frames) <= result["eval_lengths"][0] and (frames[0] != frames[-1]).any()


@pytest.mark.slow
def test_mujoco_is_filmed_without_a_screen_and_stays_in_view(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.delenv("DISPLAY", raising=False)
    Path("far.py").write_text(FAR_HOPPER)
    env = {"env_id": "far:Far-v0", "env_kwargs": '{"width": 64, "height": 64}'}
    status, _, err = shell(ppo, *flags(ppo, **env, video="film.mp4", eval_episodes=1))
    assert (status, err) == (0, "")
    red, _, blue = iio.imread("film.mp4")[0].astype(int).T
    assert (red > blue + 40).sum() > 10  # only the hopper is brown


UNREGISTERED = """
import gymnasium
from tests.envs import Counter
class Pendulum(Counter):
    pass
class Limited(Counter):
    pass
gymnasium.register("Limited-v0", Limited, max_episode_steps=2)
"""


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(
    ("name", "vector", "length"),
    [("Pendulum", "sync", 5), pytest.param("Pendulum", "async", 5, marks=pytest.mark.slow), ("Limited", "sync", 2)],
)
def test_a_class_needs_no_registration_and_is_not_taken_for_gymnasiums_namesake(name, vector, length, monkeypatch):
    Path("classes.py").write_text(UNREGISTERED)
    monkeypatch.setattr(sys, "path", [*sys.path, os.getcwd()])
    _, result = train(ppo, env_id=f"classes:{name}", env_kwargs='{"length": 5}', vector=vector)
    assert result["eval_lengths"] == [length] * 2


def stepped_on(count_of_cores, monkeypatch, steps=60, **settings):
    """How many helpers 13 envs get on this many cores, and all that their steps gave."""
    forks, fork = [], os.fork
    with monkeypatch.context() as patch:
        patch.setattr(cores, "available", lambda: count_of_cores)
        patch.setattr(os, "fork", lambda: forks.append(fork()) or forks[-1])
        with common.Envs(common.RunArgs(**settings), 13) as envs:
            results = []
            for actions in np.random.default_rng(0).uniform(-1, 1, (steps, 13, *envs.actions.shape)):
                results.append([np.column_stack([*envs.step(actions), envs.obs]).tolist(), envs.step_infos, envs.infos])
    assert not any(Path(f"/proc/{pid}").exists() for pid in forks)
    return len(forks), results


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has helpers")


@linux
@pytest.mark.parametrize("env_id", ["Hopper-v4", "Reacher-v5"])
def test_helpers_step_mujoco_on_the_other_cores_and_change_nothing(env_id, monkeypatch):
    helpers, results = zip(*(stepped_on(count, monkeypatch, env_id=env_id) for count in (1, 2, 64)))
    assert helpers == (0, 1, 2) and results[0] == results[1] == results[2]
    assert any(step_infos[-1] != infos[-1] for _, step_infos, infos in results[0])  # the last env was reset


@pytest.mark.parametrize("kind", ["wrapped", "subclassed", "not MuJoCo"])
def test_other_code_is_never_run_in_a_helper(kind, monkeypatch):
    makers = {
        "wrapped": lambda: gym.wrappers.TransformReward(HopperEnv(), lambda reward: reward + np.random.rand()),
        "subclassed": type("Mine", (HopperEnv,), {"__module__": __name__}),
        "not MuJoCo": "gymnasium.envs.classic_control:PendulumEnv",
    }
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", makers[kind]))
    assert stepped_on(2, monkeypatch, steps=1, env_id="Mine-v0")[0] == 0


@linux
def test_a_helpers_error_reaches_the_trainer_and_its_helpers_end_with_it(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 2)
    envs = common.Envs(common.RunArgs("Hopper-v4"), 8)
    with pytest.raises(gym.error.Error, match="Seed must be"):
        envs.copies[-1].reset(seed=-1)
    helper = envs.copies[-1].helper
    helper.pipe.close()  # as when the trainer is killed
    assert os.waitpid(helper.pid, 0) == (helper.pid, 0)


@linux
@pytest.mark.parametrize(("limit", "workers", "each"), [(None, 1, 8), (None, 3, 2), (None, 9, 1), ("4", 2, 2)])
def test_a_sweeps_runs_share_the_cores(limit, workers, each, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setenv("OMP_NUM_THREADS", limit or "")
    seen = []
    jobs.run_all({"job": cores.available}, lambda _, count: seen.append(count), workers, None)
    assert seen == [each] and cores.available() == int(limit or 8)
