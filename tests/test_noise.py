"""The finished policy acts as well as the one that trained, which had noise."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from algos import bc, ppo
from tests.helpers import ROOT, build, curve, having, main, train
from tools.policy import load_policy


class SetOff(gym.Env):
    """Action 0 waits, and action 1 takes one of the three steps to the goal."""

    observation_space = Box(0, 3, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place += action
        return np.float32([self.place]), float(self.place == 3), self.place == 3, False, {}


gym.register("SetOff-v0", SetOff, max_episode_steps=80)


def test_the_clone_of_an_expert_that_waits_five_steps_sets_off():
    places = [0] * 6 + [1, 2]
    actions = [0] * 5 + [1] * 3
    ends = np.arange(8) == 7
    np.savez("d.npz", observations=np.c_[places], actions=actions, terminations=ends, truncations=0 * ends)
    _, result = main(bc, "--env-id", "SetOff-v0", "--demos", "d.npz", "--updates", 300, "--run-dir", "run")
    assert result["eval_returns"] == [1] * 10
    policy = load_policy("run")
    assert np.mean([policy([0]) for _ in range(1000)]) == pytest.approx(1 / 6, abs=0.06)
    assert main(bc, "--evaluate", "run", "--eval-greedy")[1]["eval_returns"] == [0] * 10


def sigmas(script, monkeypatch, **settings):
    """The σ that each round of two steps plays with, when none is learned."""
    seen = []
    make_batch = script.make_batch
    monkeypatch.setattr(script, "make_batch", lambda *x: seen.append(x[0].log_std.exp().item()) or make_batch(*x))
    still = {"learning_rate": 1e-12, "max_kl": 1e-12, "update_epochs": 1, "eval_episodes": 0}
    sizes = {"num_envs": 1, "num_steps": 2, "total_timesteps": 50}
    train(script, env_id="Pendulum-v1", init_log_std=math.log(2), run_dir="run", **still | sizes | settings)
    return seen


@having("widen_noise")
def test_a_chain_of_runs_keeps_the_learned_sigma(script, monkeypatch):
    assert sigmas(script, monkeypatch) == pytest.approx([2] * 25, rel=1e-3)
    agent, _ = train(script, env_id="Pendulum-v1", init_from="run", total_timesteps=0, eval_episodes=0)
    assert agent.log_std.exp().item() == pytest.approx(2, rel=1e-3)


def test_a_faded_run_of_release_0_3_acts_with_its_faded_sigma_and_trains_on_with_its_learned_one():
    saved = torch.load(ROOT / "tests/fixtures/release_0_3/ppo/checkpoint.pt")
    saved["state"]["agent"]["log_std"] = torch.full((4,), -1.3)
    saved["state"]["optimizer"]["param_groups"][0] |= {"learned_log_std": [1.0] * 4, "share": 1e-6}
    Path("old").mkdir()
    torch.save(saved, "old/checkpoint.pt")
    for argv, log_std in [
        (["--evaluate", "old"], -1.3),
        (["--init-from", "old", "--total-timesteps", 0], 1),
        (["--resume", "old", "--total-timesteps", 48, "--no-anneal-lr", "--run-dir", "longer"], 1),
        (["--resume", "old"], -1.3),
    ]:
        assert main(ppo, *argv)[0].log_std.tolist() == pytest.approx([log_std] * 4, abs=1e-3), argv
    assert curve("longer", "charts/learning_rate")[-1][1] == pytest.approx(saved["args"]["learning_rate"] * 1e-6)


class Wager(gym.Env):
    """One step, which pays the action's size times `pays`."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(-9, 9, (1,))

    def __init__(self, pays):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), self.pays * abs(action[0]), True, False, {}


gym.register("Wager-v0", Wager)


@having("widen_noise")
@pytest.mark.parametrize(
    ("pays", "own", "given", "chosen"), [(1, -3, None, 0), (-1, -3, None, -3), (1, -3, -2, -2), (-1, 0.5, None, 0.5)]
)
def test_a_trained_policy_gets_more_noise_only_if_it_earns_no_less_with_it(script, pays, own, given, chosen):
    settings = {"env_id": "Wager-v0", "env_kwargs": f'{{"pays": {pays}}}', "total_timesteps": 0}
    train(script, **settings, init_log_std=own, run_dir="first")
    agent, _ = train(script, **settings, init_log_std=given, init_from="first")
    assert agent.log_std.item() == chosen


@having("FIRST_LOG_STD")
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Ant-v4"])
def test_a_new_policys_noise_is_as_wide_for_any_number_of_joints(script, env_id):
    agent, envs, _ = build(script, env_id=env_id)
    obs = torch.zeros(20_000, *envs.obs_shape)
    noise = agent.act(obs, sample=True)[0] - agent.act(obs)[0]
    assert noise.std().item() == pytest.approx(0.607, rel=0.02)
