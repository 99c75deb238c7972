"""Each script learns a small task in seconds."""

import gymnasium as gym
import numpy as np
import pytest

from algos import a2c, bc_lstm, gail, gail_lstm, gail_sac, ppo, ppo_lstm, sac, tdmpc2, trpo, trpo_lstm
from tests.helpers import each, toy, train

LEARNERS = [a2c, trpo, ppo, ppo_lstm, trpo_lstm]
SMALL = {"num_envs": 8, "num_steps": 8, "hidden_size": 16, "learning_rate": 1e-2, "eval_episodes": 40}
REPLAYED = {"update_ratio": 0.7, "batch_size": 32, "learning_starts": 128, "horizon": 2, "plan_iterations": 3}
REPLAYED |= {"num_samples": 32, "num_elites": 4, "encoder_size": 16, "latent_groups": 2}
CASH_OUT = "benchmarks.tasks:CashOut-v0"
RECALL = {"env_id": "benchmarks.tasks:Recall-v0", "env_kwargs": '{"length": 3}'}


def score(script, rounds, **settings):
    rounds *= 3 if script is a2c else 1
    settings = {
        "critic_learning_rate": 1e-2,
        "disc_learning_rate": 1e-2,
        "disc_steps": 4,
        "eval_greedy": True,
    } | settings
    return np.mean(train(script, **SMALL | settings, total_timesteps=64 * rounds, epochs=rounds)[1]["eval_returns"])


def gentle(script):
    """Two networks that chase each other need smaller steps."""
    return {"learning_rate": 3e-3} if script is gail_lstm else {}


def demonstrate(observations, actions, ended):
    np.savez("d.npz", observations=observations, actions=actions, terminations=ended, truncations=0 * ended)
    return "d.npz"


@each(LEARNERS)
def test_a_task_that_needs_time_limits_bootstrapped(script):
    assert score(script, 60, env_id=CASH_OUT, gamma=0.9, gae_lambda=0.5, max_kl=0.005) == 2  # cashing out earns 4


@each(LEARNERS)
def test_continuous_actions(script):
    assert score(script, 40, **toy("Match")) > -0.15  # the best constant action earns -0.5


@each([gail, gail_lstm, bc_lstm])
@pytest.mark.slow
def test_continuous_actions_by_imitation(script):
    targets = np.linspace(-1, 1, 64)[:, None]
    demos = demonstrate(targets, targets, np.ones(64))
    assert score(script, 40, **toy("Match"), demos=demos, reward="logit", **gentle(script)) > -0.3


@pytest.mark.slow
@each([a2c, trpo, ppo, ppo_lstm])
def test_images(script):
    assert score(script, 100, env_id="benchmarks.tasks:Dot-v0", env_kwargs='{"size": 8}', learning_rate=3e-3) >= 0.9


@pytest.mark.slow
def test_images_by_imitation():
    env = {"env_id": "benchmarks.tasks:Dot-v0", "env_kwargs": '{"size": 8}'}
    dot = gym.make(env["env_id"], size=8).unwrapped
    frames, quarters = zip(*[(dot.reset(seed=seed)[0], dot.quarter) for seed in range(500)])
    demos = demonstrate(np.array(frames), np.array(quarters), np.ones(500))
    assert score(gail, 100, **env, demos=demos, reward="logit", learning_rate=3e-3, gradient_penalty=0.1) >= 0.9


@each([ppo_lstm, trpo_lstm])
@pytest.mark.slow
def test_memory(script):
    # With fewer units and less entropy, most seeds settle on one answer for two of the cues.
    assert score(script, 80, **RECALL, hidden_size=32, ent_coef=0.1) == 1


@each([bc_lstm, gail_lstm])
@pytest.mark.slow
def test_memory_by_imitation(script):
    cues = np.arange(40) % 4
    observations = np.zeros((40, 3, 5))
    observations[:, 0, :4], observations[:, :, 4] = np.eye(4)[cues], [0, 1 / 3, 2 / 3]
    actions = np.outer(cues, [0, 1, 1])  # by then the cue is out of sight
    demos = demonstrate(observations.reshape(-1, 5), actions.ravel(), np.arange(120) % 3 == 2)
    settings = {"ent_coef": 0.3, "gamma": 0.1, "reward": "logit", "gradient_penalty": 0, "hidden_size": 32}
    assert score(script, 100, **RECALL, demos=demos, **settings | gentle(script)) >= 0.7  # chance is 0.25


@each([sac, tdmpc2])
@pytest.mark.slow
def test_off_policy_continuous_actions(script):
    assert score(script, 10, **toy("Match"), **REPLAYED) > -0.15


def test_off_policy_imitation():
    targets = np.linspace(-1, 1, 64)[:, None]
    demos = demonstrate(targets, targets, np.ones(64))
    assert score(gail_sac, 10, **toy("Match"), **REPLAYED, demos=demos, reward="logit", disc_steps=20) > -0.3


@each([sac, tdmpc2])
@pytest.mark.slow
def test_off_policy_time_limits_are_bootstrapped(script):
    assert score(script, 10, env_id=CASH_OUT, env_kwargs='{"continuous": true}', **REPLAYED, gamma=0.9, tau=0.2) == 2
