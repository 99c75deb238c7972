"""GAIL tells the endings that its expert reaches from the others."""

from unittest import mock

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


def all_rows(absorbing, side):
    with mock.patch("torch.randint", lambda high, *_, **__: torch.arange(high)):
        return absorbing.draw_rows(side, 1)


@pytest.mark.parametrize(
    ("reward", "terminated", "cut", "state"), [("endings", 4, 0, -4), ("endings", 1, 3, -1), ("absorbing", 4, 0, 0)]
)
def test_an_absorbing_state_keeps_a_fraction_of_the_terminal_state_and_no_action(reward, terminated, cut, state):
    agent, _ = train(gail, **FORK, demos=demonstrate(terminated, cut), total_timesteps=0)
    last = torch.tensor([[-4, 0.5, 0]])
    assert gail.absorbing_states(agent.discriminator, last, gail.Args(reward=reward)).tolist() == [[state, 0, 10]]


@each([gail_sac])
@pytest.mark.parametrize(
    ("reward", "terminated", "cut", "w"), [("endings", 4, 0, 1), ("endings", 1, 3, 0.25), ("absorbing", 4, 0, 0)]
)
def test_an_absorbing_row_holds_a_share_of_the_last_state_and_no_action(
    script, reward, terminated, cut, w, monkeypatch
):
    seen = []
    monkeypatch.setattr(
        script,
        "update_discriminator",
        lambda *given: seen.append([all_rows(given[2], side) for side in given[3:5]]) or {},
    )
    train(script, **FORK, demos=demonstrate(terminated, cut), reward=reward, absorbing_rows=3)
    expert, policy = seen[-1]
    # The expert's observations are 0 and 1 equally often, so room 1 is standardised to 1, and room -1 to -3.
    torch.testing.assert_close(expert[8:], torch.tensor([w, 0.0, 10]).expand(3 * terminated, -1))
    steps = policy[policy[:, -1] == 0]
    rooms = steps[steps[:, 0].round() != -1, 0]
    assert set(rooms.round().tolist()) == {1, -3}
    expected = torch.tensor([[w * room, 0, 10] for room in rooms.tolist()] * 3)
    torch.testing.assert_close(policy[len(steps) :], expected)


@each([gail_sac])
def test_endings_are_blurred_as_widely_as_the_experts_are_scattered(script, monkeypatch):
    seen = []
    monkeypatch.setattr(script, "update_discriminator", lambda *given: seen.append(given[2]) or {})
    train(script, **FORK, demos=demonstrate(4))
    expert = torch.tensor([[-2.0, 5, 10], [2, 5, 10], [7, 7, 0]]).repeat(2000, 1)
    policy = torch.tensor([[1.0, 1, 10], [3, 3, 0]]).repeat(3000, 1)
    for rows, blurred in zip((expert, policy), seen[0].blur(expert, policy)):
        absorbed = rows[:, -1] == 10
        assert (blurred - rows)[absorbed].std(0).tolist() == pytest.approx([2, 0, 0], rel=0.05)
        assert blurred[~absorbed].equal(rows[~absorbed])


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
    settings |= {"absorbing_rows": 1, "gradient_penalty": 0.1} | ({} if script is gail_sac else {"gamma": 0.98})
    agent, _ = train(script, **FORK, **settings, demos=demonstrate(20), reward=reward)
    disc, *absorbing, _, _, args = seen[-1]
    obs, actions = torch.tensor([[0.0], [0], [1], [-1]]), torch.zeros(4, 1)
    if script is gail_lstm:
        _, state = agent.trunk(obs[:2], no_past(agent, 2))
        obs = script.with_memory(agent, obs, torch.cat([no_past(agent, 2), state]), args)
    rows = disc.encode(obs, actions)
    good, bad = rewards(disc, *absorbing, rows[2:], torch.tensor([True, True]), args)
    assert least < good - bad < most


@pytest.mark.slow
def test_gail_with_no_flags_passes_the_pillar():
    scripted.record("steer", "d.npz")
    _, result = main(gail, "--env-id", "benchmarks.tasks:Pillar-v0", "--demos", "d.npz", "--eval-episodes", 100)
    assert np.mean(result["eval_successes"]) >= 0.85
