"""The adapted tasks of benchmarks/tasks.py."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from algos import ppo, ppo_lstm, tdmpc2
from benchmarks import scripted, tasks  # noqa: F401
from plainrl import common
from tests.helpers import ROOT, train

FRAMES = """
import sys, numpy as np, common
env_id = sys.argv[1]
args = common.RunArgs(env_id, '{"obs_width": 32, "obs_height": 24}')
actions = np.random.default_rng(0).integers(3, size=(120, 4, 1))
envs = common.Envs(args, 4)
together = [envs.obs] + [(envs.step(a), envs.obs)[1] for a in actions]
envs.close()
for i, seed in enumerate(np.random.SeedSequence([args.seed, 0, 0]).generate_state(4).tolist()):
    env = common.make_env(common.RunArgs("miniworld:MiniWorld-MazeS2-v0", args.env_kwargs))
    solo = [env.reset(seed=seed)[0]]
    for action in actions[:, i, 0]:
        obs, _, terminated, truncated, _ = env.step(action)
        solo.append(env.reset()[0] if terminated or truncated else obs)
    assert np.array_equal(solo, np.array(together)[:, i]) and np.std(solo) > 10
print(type(envs.copies[0]).__name__)
"""


@pytest.mark.parametrize(
    ("adapted", "base", "keep"),
    [("CartPoleNoVelocity-v1", "CartPole-v1", [0, 2]), ("PendulumNoVelocity-v1", "Pendulum-v1", [0, 1])],
)
def test_only_the_velocities_are_hidden(adapted, base, keep):
    ours, theirs = gym.make(adapted), gym.make(base)
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0][keep])


def test_recall_pays_only_for_naming_the_cue_at_the_end():
    env = gym.make("Recall-v0")
    for error in (0, 1):
        cue = env.reset(seed=3)[0].argmax()
        steps = [env.step((cue + error) % 4) for _ in range(10)]
        assert [step[1:3] for step in steps] == [(0, False)] * 9 + [(1 - error, True)]
        assert not any(step[0][:4].any() for step in steps)


def test_the_scripted_expert_finds_its_way_round_the_maze():
    pytest.importorskip("gymnasium_robotics")
    scripted.record("roll", "d.npz", episodes=10)
    data = np.load("d.npz")
    assert data["rewards"][data["terminations"]].tolist() == [1] * 10


@pytest.mark.parametrize("expert", ["steer", "skate", "fetch"])
def test_a_scripted_expert_always_reaches_the_goal_and_a_random_policy_often_ends_elsewhere(expert):
    scripted.record(expert, "d.npz", episodes=100)
    data = np.load("d.npz")
    assert data["rewards"][data["terminations"]].tolist() == [1] * 100
    env = common.make_env(common.RunArgs(scripted.EXPERTS[expert][0]))
    env.env.action_space.seed(0)
    lasts = [list(common.play_episode(lambda _: env.action_space.sample(), env, seed, 100))[-1] for seed in range(100)]
    assert sum(step.terminated and step.reward < 1 for step in lasts) > 5


def test_the_dot_is_in_the_quarter_that_pays():
    env = gym.make("Dot-v0")
    for seed in range(20):
        y, x, _ = np.argwhere(env.reset(seed=seed)[0] == 255).mean(0)
        assert env.step(2 * (y > 8) + (x > 8))[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "package"),
    [("RepeatPreviousEasy-v0", "popgym"), ("PositionOnlyCartPoleEasy-v0", "popgym"), ("MemoryS9-v0", "minigrid")],
)
def test_memory_tasks_train(task, package):
    pytest.importorskip(package)
    assert train(ppo_lstm, env_id=f"benchmarks.tasks:{task}")[1]["steps"] == 32


@pytest.mark.slow
def test_an_atari_step_is_four_frames_and_shows_the_last_four_pictures():
    pytest.importorskip("ale_py")
    env = gym.make("Atari-v0", screen_size=10)  # each pixel is then the mean of 21 rows by 16 columns
    pictures, ale = [env.reset(seed=0)[0][-1]], env.unwrapped.ale
    console = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0, obs_type="grayscale")
    console.reset(seed=0)
    for action in [0] * (ale.getEpisodeFrameNumber() - 4) + [1] * 4:  # the random wait at the start, and FIRE
        console.step(action)
    points = 0
    for action in np.random.default_rng(0).integers(6, size=200):
        obs, reward, terminated, *_ = env.step(action)
        frames, rewards, *_ = zip(*(console.step(action) for _ in range(4)))
        pictures.append(np.maximum(*frames[2:]).reshape(10, 21, 10, 16).mean((1, 3)))
        np.testing.assert_allclose(obs[-len(pictures) :], pictures[-4:], atol=0.51)
        assert reward == sum(rewards) and not terminated
        points += abs(reward)
    assert points > 0


@pytest.mark.slow
def test_ppo_takes_an_atari_game_as_images_and_counts_steps_not_frames():
    pytest.importorskip("ale_py")
    settings = {"env_kwargs": '{"game": "Breakout"}', "eval_episodes": 0, "run_dir": "run"}
    agent, result = train(ppo, env_id="benchmarks.tasks:Atari-v0", **settings)
    assert result["steps"] == 32 and agent.logit_mask.shape == (1, 4) and agent.actor[0].shapes == [(4, 84, 84)]
    assert agent.obs_stats.count == 32


@pytest.mark.slow
def test_a_game_that_waits_for_fire_goes_on_without_the_policys_help():
    pytest.importorskip("ale_py")
    env = gym.make("Atari-v0", game="Breakout", screen_size=10)
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(1000))  # all five balls are served, and lost


@pytest.mark.slow
def test_dm_control_repeats_actions_and_counts_every_step(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")
    ours, theirs = gym.make("cartpole-swingup-v0"), gym.make("shimmy:dm_control/cartpole-swingup-v0")
    assert ours.metadata["render_fps"] == pytest.approx(1 / (2 * theirs.unwrapped.control_timestep()))
    ours.reset(seed=0), theirs.reset(seed=0)
    (obs, reward, *_), steps = ours.step([1.0]), [theirs.step([1.0]) for _ in range(2)]
    np.testing.assert_equal((obs, reward), (steps[1][0], steps[0][1] + steps[1][1]))
    _, result = train(tdmpc2, env_id="benchmarks.tasks:cartpole-swingup-v0", total_timesteps=64, run_dir="run")
    assert result["steps"] == 64 and result["eval_lengths"] == [500, 500]
    assert common.load_checkpoint("run")["state"]["replay"]["count"] == 32


@pytest.mark.slow
def test_the_planner_takes_the_dogs_38_actions(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")
    agent, result = train(tdmpc2, env_id="benchmarks.tasks:dog-run-v0", total_timesteps=64, eval_episodes=0)
    assert result["steps"] == 64 and agent.action_size == 38


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "vector"),
    [("benchmarks.tasks:MazeS2-v0", "Edge"), ("miniworld:MiniWorld-MazeS2-v0", "Worker")],
)
def test_several_mazes_give_the_frames_of_solo_runs(env_id, vector, monkeypatch):
    pytest.importorskip("pyglet")
    monkeypatch.delenv("DISPLAY", raising=False)
    if env_id.startswith("miniworld"):  # ours must need no set-up
        monkeypatch.setenv("PYGLET_HEADLESS", "1")
    done = subprocess.run([sys.executable, "-c", FRAMES, env_id], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and vector in done.stdout, done.stderr


def test_an_order_reaches_the_shelf_after_four_steps_and_a_lost_sale_costs_nine():
    env = gym.make("Inventory-v0")
    env.reset(seed=0)
    demands = np.random.default_rng(0).poisson(5, 12)  # as the env draws them
    shelf, deliveries = 10, [5, 5, 5, 7] + [0] * 8
    for t, (demand, delivery) in enumerate(zip(demands, deliveries)):
        obs, reward, *_ = env.step(np.float32([7.2 * (t == 0)]))
        assert reward == (demand - shelf if shelf > demand else 9 * (shelf - demand))
        shelf = max(shelf - demand, 0) + delivery
        assert obs[0] == shelf
