"""GAIL tells the endings that its expert reaches from the others."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from algos import gail, gail_lstm, gail_sac
from benchmarks import scripted
from tests.envs import Toy
from tests.helpers import each, main, no_past, train

adversarial = each([gail, gail_lstm, gail_sac])
FORK = {"env_id": f"{__name__}:Fork-v0"}


class Fork(Toy):
    """The first action's sign picks one of two rooms, where any action ends the episode. Only room 1 pays."""

    action_space = Box(-1, 1, (1,))

    def observe(self):
        return np.float32([self.room if self.t else 0])

    def play(self, action):
        if self.t == 1:
            self.room = 1 if action[0] > 0 else -1
        return float(self.t == 2 and self.room == 1), self.t == 2


gym.register("Fork-v0", Fork)


def demonstrate(terminated, cut=0):
    """Episodes of Fork that end in room 1. Their actions are random, so only the rooms can teach."""
    count = terminated + cut
    last = np.tile([False, True], count)
    terminations = last & (np.arange(2 * count) < 2 * terminated)
    actions = np.random.default_rng(0).uniform(-1, 1, (2 * count, 1))
    np.savez("d.npz", observations=last[:, None], actions=actions, terminations=terminations, truncations=last)
    return "d.npz"


@each([gail, gail_sac])
@pytest.mark.parametrize(
    ("reward", "terminated", "cut", "state"), [("endings", 4, 0, -4), ("endings", 1, 3, -4), ("absorbing", 4, 0, 0)]
)
def test_an_absorbing_state_keeps_the_terminal_state_and_no_action(script, reward, terminated, cut, state):
    agent, _ = train(script, **FORK, demos=demonstrate(terminated, cut), total_timesteps=0)
    last = torch.tensor([[-4, 0.5, 0]])
    assert script.absorbing_states(agent.discriminator, last, script.Args(reward=reward)).tolist() == [[state, 0, 10]]


@pytest.mark.slow
def test_gail_seeks_a_good_ending_that_its_few_demonstrations_lack():
    """Any swing above the line ends Acrobot. A policy that waits for one of the expert's ten takes twice as long."""
    scripted.record("pump", "d.npz")
    _, result = main(
        gail, "--env-id", "Acrobot-v1", "--demos", "d.npz", "--total-timesteps", 75_000, "--eval-episodes", 50
    )
    assert np.median(result["eval_lengths"]) < 105


@adversarial
@pytest.mark.parametrize(("reward", "least", "most"), [("endings", 30, np.inf), ("absorbing", 0, 10)])
@pytest.mark.slow
def test_the_experts_last_step_is_worth_more_than_one_that_ends_elsewhere(script, reward, least, most, monkeypatch):
    """With one absorbing state, they differ by a single step's logit. With one each, by the logits ever after."""
    seen, rewards = [], script.imitation_rewards
    monkeypatch.setattr(script, "imitation_rewards", lambda *given: seen.append(given) or rewards(*given))
    settings = {"total_timesteps": 320, "disc_steps": 8, "disc_learning_rate": 1e-2, "learning_rate": 1e-9}
    settings |= {"gradient_penalty": 0.1, "gamma": 0.98}
    agent, _ = train(script, **FORK, **settings, demos=demonstrate(20), reward=reward)
    disc, _, _, args = seen[-1]
    obs, actions = torch.tensor([[0.0], [0], [1], [-1]]), torch.zeros(4, 1)
    if script is gail_lstm:
        _, state = agent.trunk(obs[:2], no_past(agent, 2))
        obs = script.with_memory(agent, obs, torch.cat([no_past(agent, 2), state]), args)
    rows = disc.encode(obs, actions)
    good, bad = rewards(disc, rows[2:], torch.tensor([True, True]), args)
    assert least < good - bad < most


@pytest.mark.slow
def test_gail_with_no_flags_passes_the_pillar():
    scripted.record("steer", "d.npz")
    _, result = main(gail, "--env-id", "benchmarks.tasks:Pillar-v0", "--demos", "d.npz", "--eval-episodes", 100)
    assert np.mean(result["eval_successes"]) >= 0.85
