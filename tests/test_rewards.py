"""Rescaling keeps the order of rewards, only real bounds hold an action back, and successes are counted rightly."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from algos import a2c, ppo, tdmpc2, trpo
from plainrl import common
from tests.envs import Toy
from tests.helpers import curve, each, having, main, refused, train


class Pays(Toy):
    """One step, which pays `least` and 1 more for action 1."""

    def __init__(self, least, **kwargs):
        super().__init__(**kwargs)
        self.least = least

    def play(self, action):
        return self.least + float(np.sum(action)), True


class AimsAtTen(Toy):
    action_space = Box(-np.inf, np.inf, (1,))

    def play(self, action):
        return -abs(action[0] - 10), True


class TellsOnlyOfSuccess(Toy):
    """Every fourth episode succeeds at its second step, and the others meet the time limit there."""

    def __init__(self, key):
        self.key = key
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, *_ = super().step(action)
        won = self.t == 2 and self.episode % 4 == 0
        return obs, 0.0, won, False, {self.key: True} if won else {}


class GivesFractions(Toy):
    def __init__(self, nested):
        self.nested = nested
        self.observation_space = Dict(a=Box(0, 9, (4, 4), int), b=Discrete(2)) if nested else Box(0, 255, (4, 4), "u1")

    def observe(self):
        return {"a": np.full((4, 4), 0.5), "b": 0} if self.nested else np.full((4, 4), 0.5)


for env in (Pays, AimsAtTen, TellsOnlyOfSuccess, GivesFractions):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=2)
SMALL = {"num_envs": 16, "num_steps": 4, "learning_rate": 1e-2, "eval_episodes": 1}


@having("ReturnScaler")
@pytest.mark.parametrize("paid", [(1, 2), (10, 11), (-1e6, -1e6 + 1e3)])
@pytest.mark.parametrize("length", [1, 400])
def test_the_larger_of_two_rewards_stays_larger(script, paid, length):
    rewards = torch.zeros(length, 2)
    rewards[-1] = torch.tensor(paid)
    ended = rewards != 0
    rollout = script.Rollout(*[None] * len(script.Rollout._fields))
    scaled = script.ReturnScaler(2, 0.99)(rollout._replace(rewards=rewards, terminated=ended, truncated=ended)).rewards
    assert (scaled[-1, 1] / scaled[-1, 0]).item() == pytest.approx(paid[1] / paid[0], rel=1e-5)


@pytest.mark.slow
def test_ppo_takes_the_larger_of_two_late_rewards():
    argv = ["--env-id", "benchmarks.tasks:LatePay-v0", "--total-timesteps", 80_000, "--eval-episodes", 1]
    agent, result = main(ppo, *argv)
    assert result["eval_returns"] == [2] and agent.policy(torch.ones(1, 1)).log_p[0, 0, 1].exp() > 0.9


@each([a2c, ppo, trpo])
def test_ten_or_eleven_is_learned_as_zero_or_one_is(script):
    agent, _ = train(script, env_id="Pays-v0", env_kwargs='{"least": 10}', **SMALL, total_timesteps=64 * 40)
    assert agent.policy(torch.zeros(1, 1)).log_p[0, 0, 1].exp() > 0.9


@each([a2c, ppo, trpo])
@pytest.mark.slow
def test_an_unbounded_action_goes_to_ten(script):
    settings = SMALL | {"learning_rate": 0.05, "max_kl": 0.1, "ent_coef": 0.3, "target_kl": None}
    _, result = train(script, env_id="AimsAtTen-v0", **settings, total_timesteps=64 * 100)
    assert result["eval_returns"][0] > -0.5


def test_the_planner_stops_at_values_that_its_bins_cannot_tell_apart():
    with pytest.raises(common.TrainingError, match="Scale rewards down"):
        train(tdmpc2, env_id="Pays-v0", env_kwargs='{"least": 30000, "continuous": true}')


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_an_episode_that_tells_of_no_success_has_failed(key):
    env = {"env_id": "TellsOnlyOfSuccess-v0", "env_kwargs": f'{{"key": "{key}"}}'}
    _, result = train(ppo, **env, run_dir="run")
    assert curve("run", "charts/success_rate") == [(16, 0.25), (32, 0.25)] and result["eval_successes"] == [True] * 2
    train(ppo, **env, num_steps=2, total_timesteps=16, run_dir="short")  # a round in which none tells is a point too
    assert [rate for _, rate in curve("short", "charts/success_rate")] == [1, 0, 0, 0]


@pytest.mark.parametrize("nested", ["true", "false"])
def test_fractions_that_would_be_cut_to_zero_are_refused(nested):
    with refused("fractions"):
        train(ppo, env_id="GivesFractions-v0", env_kwargs=f'{{"nested": {nested}}}')
