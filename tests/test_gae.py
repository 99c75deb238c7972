"""Advantages, and what each kind of episode end does to them."""

import numpy as np
import pytest
import torch

from algos import a2c, ppo, ppo_lstm, trpo, trpo_lstm
from tests.helpers import ON_POLICY, RECURRENT, batch_of, build, curve, each, having, no_past, play, toy, train


def gae(script, rewards, terminated, truncated, values, next_values, gamma, lam):
    def column(x, dtype=torch.float64):
        return torch.tensor(np.array(x), dtype=dtype).reshape(len(x), -1)

    given = {"rewards": column(rewards), "terminated": column(terminated, bool), "truncated": column(truncated, bool)}
    rollout = script.Rollout(**dict.fromkeys(script.Rollout._fields) | given)
    return script.compute_gae(rollout, column(values), column(next_values), gamma, lam).numpy()


@having("compute_gae")
def test_gae_equals_the_plain_double_sum(script):
    rng = np.random.default_rng(0)
    for _ in range(100):
        steps, envs = rng.integers(1, 9, 2)
        gamma, lam = rng.choice([0, 1, rng.random(), rng.random()], 2)
        rewards, values, next_values = rng.normal(size=(3, steps, envs))
        terminated, truncated = rng.random((2, steps, envs)) < rng.random()
        expected = np.zeros((steps, envs))
        for t, n in np.ndindex(steps, envs):
            for u in range(t, steps):
                future = 0 if terminated[u, n] else next_values[u, n]
                expected[t, n] += (gamma * lam) ** (u - t) * (rewards[u, n] + gamma * future - values[u, n])
                if terminated[u, n] or truncated[u, n]:
                    break
        found = gae(script, rewards, terminated, truncated, values, next_values, gamma, lam)
        assert found == pytest.approx(expected, abs=1e-5)


@having("compute_gae")
def test_termination_wins_over_truncation(script):
    assert gae(script, [1], [True], [True], [0], [5], 0.9, 0.95).item() == 1
    assert gae(script, [1], [False], [True], [0], [5], 0.9, 0.95).item() == 5.5


@having("compute_gae")
def test_an_ending_cuts_the_sum(script):
    assert gae(script, [1, 1, 1], [0, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0], 1, 1).ravel().tolist() == [2, 1, 1]


@each(ON_POLICY)
def test_an_unfinished_episode_bootstraps_from_its_own_next_state(script):
    agent, envs, args = build(script, **toy("Counter", length=99), gamma=0.5, gae_lambda=1, memory=False)
    envs.copies[1].unwrapped.t = 50  # this env's next observations are 51, 52, 53
    batch = batch_of(script, agent, play(script, agent, envs, 3), args)
    last = torch.tensor([[3.0], [53.0]])
    values = agent.value(agent.trunk(last, no_past(agent, 2))[0] if script in RECURRENT else last)
    first_steps = batch.returns[[0, 3] if script in RECURRENT else [0, 1]]
    torch.testing.assert_close(first_steps, 1 + 0.5 + 0.25 + 0.125 * values)


@each([a2c, trpo, ppo, ppo_lstm, trpo_lstm])  # the GAIL scripts have their own reward, and copies of this code
def test_a_time_limit_does_not_end_the_value(script, monkeypatch):
    monkeypatch.setattr(script.ReturnScaler, "forward", lambda _, rollout: rollout)
    settings = {"gamma": 0.9, "memory": False, "learning_rate": 0.1, "max_grad_norm": 100}
    settings["critic_learning_rate"] = 0.1
    agent, _ = train(script, **toy("Toy"), **settings, num_steps=3, total_timesteps=6 * (300 if script is a2c else 100))
    obs = torch.zeros(1, 1)
    value = agent.value(agent.trunk(obs, no_past(agent, 1))[0] if script in RECURRENT else obs)
    assert value.item() == pytest.approx(10, abs=0.5)


@each(ON_POLICY)
def test_no_reset_step_is_trained_on(script):
    agent, envs, _ = build(script, **toy("Counter"), num_envs=1)
    rollout = play(script, agent, envs, 6)
    assert rollout.obs.flatten().tolist() == [0, 1, 2, 0, 1, 2]
    assert rollout.next_obs.flatten().tolist() == [1, 2, 3, 1, 2, 3]
    assert envs.episodes == [(3, 3, None)] * 2


@each(ON_POLICY)
def test_logged_returns_are_the_envs_own(script):
    train(script, **toy("Counter"), run_dir="run")
    assert curve("run", "charts/episodic_return") == [(16, 3), (32, 3)]


@having("ReturnScaler")
def test_rewards_are_divided_by_the_root_mean_square_of_the_discounted_sum(script):
    agent, envs, _ = build(script, **toy("Counter"), num_envs=1)
    scaler = script.ReturnScaler(1, 0.5)
    scaler(play(script, agent, envs, 2))  # the episode, and its sum, go on into the next rollout
    scaled = scaler(play(script, agent, envs, 3)).rewards
    assert scaled.flatten().tolist() == pytest.approx(
        [1 / np.mean(np.square([1, 1.5, 1.75, 1, 1.5])) ** 0.5] * 3, rel=1e-4
    )
